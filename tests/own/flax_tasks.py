"""Flax and Equinox models with state, as their authors would bring them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import launcher

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def images(split):
    """The class is the brightness, so a net is lost in evaluation without its statistics."""
    rng = np.random.default_rng(split == "train")
    labels = rng.integers(2, size=96 if split == "train" else 20)
    pixels = 5 + 2.0 * labels[:, None, None, None] + rng.normal(size=(len(labels), 5, 5, 1))
    return pixels.astype(np.float32), labels


class OnImages:
    def examples(self, split):
        return [{"x": x, "y": y} for x, y in zip(*images(split), strict=True)]

    def losses(self, logits, batch):
        return {"class": cross_entropy(logits, batch["y"])}


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        x = nn.Conv(4, (3, 3), padding="VALID", use_bias=False)(x)
        x = nn.BatchNorm(use_running_average=not training, momentum=0.8)(x)
        return nn.Dense(2, kernel_init=boxed)(nn.relu(x).mean((1, 2)))


class Linen(OnImages, launcher.BatchTask):
    def variables(self, key):
        return LinenNet().init(key, jnp.zeros((1, 5, 5, 1)), False)

    def init(self, key):
        return self.variables(key)["params"]

    def init_state(self, key):
        return {"batch_stats": self.variables(key)["batch_stats"]}

    def predict(self, params, state, batch, context):
        variables = {"params": params, **state}
        return LinenNet().apply(variables, batch["x"], context.training, mutable=list(state))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 4, (3, 3), padding="VALID", use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.8, rngs=rngs)
        self.out = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x, training):
        x = self.norm(self.conv(x), use_running_average=not training)
        return self.out(nnx.relu(x).mean((1, 2)))


class Nnx(OnImages, launcher.BatchTask):
    def init(self, key):
        self.graph, params, _ = nnx.split(NnxNet(nnx.Rngs(key)), nnx.Param, ...)
        return params

    def init_state(self, key):
        return nnx.state(NnxNet(nnx.Rngs(key)), nnx.BatchStat)

    def predict(self, params, state, batch, context):
        net = nnx.merge(self.graph, params, state)
        return net(batch["x"], context.training), nnx.state(net, nnx.BatchStat)


class EquinoxNet(eqx.Module):
    norm: eqx.nn.BatchNorm
    out: eqx.nn.Linear

    def __init__(self, key):
        self.norm = eqx.nn.BatchNorm(25, "batch", momentum=0.8, mode="batch")
        self.out = eqx.nn.Linear(25, 2, key=key)

    def __call__(self, x, state):
        x, state = self.norm(x.ravel(), state)
        return self.out(x), state


class Equinox(OnImages, launcher.BatchTask):
    def init(self, key):
        return eqx.nn.make_with_state(EquinoxNet)(key)[0]

    def init_state(self, key):
        return eqx.nn.make_with_state(EquinoxNet)(key)[1]

    def predict(self, params, state, batch, context):
        net = eqx.nn.inference_mode(params, not context.training)
        return jax.vmap(net, (0, None), (0, None), axis_name="batch")(batch["x"], state)


class StatisticsAsParameters(OnImages, launcher.Task):
    def __init__(self, library, updates=True):
        self.library, self.updates = library, updates

    def init(self, key):
        return Linen().variables(key) if self.library == "linen" else NnxNet(nnx.Rngs(key))

    def predict(self, params, example, dropout):
        x, training = example["x"][None], dropout.enabled and self.updates
        if self.library == "linen":
            return LinenNet().apply(params, x, training, mutable=["batch_stats"])[0][0]
        return params(x, training)[0]


class Dropping(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 32, rngs=rngs)
        self.again = self.first
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.salt = nnx.data(jax.random.key(5))


class NnxDropout(launcher.Task):
    """The metrics spell out the mask of the first and of the second example."""

    def __init__(self, keeps_rngs=False):
        self.kept = nnx.Dropout(0.5, rngs=nnx.Rngs(0)) if keeps_rngs else None

    def examples(self, split):
        return [{"x": np.ones(4), "id": n % 4} for n in range(16)] if split == "train" else None

    def init(self, key):
        return Dropping(nnx.Rngs(key))

    def predict(self, net, example, dropout):
        drop = net.drop if self.kept is None else nnx.clone(self.kept)
        hidden = net.first(example["x"]) + net.again(example["x"]) + jax.random.uniform(net.salt)
        return drop(hidden, deterministic=not dropout.enabled)

    def losses(self, hidden, example):
        return {"square": (hidden**2).sum()}

    def metrics(self, hidden, example):
        mask = (hidden[:16] != 0) @ 2 ** jnp.arange(16)
        return {f"mask_{n}": mask * (example["id"] == n) for n in (0, 1)}


class OnlyDecay(launcher.Task):
    def examples(self, split):
        return [{"x": 0.0}] * 16 if split == "train" else None

    def init(self, key):
        keys, ones = jax.random.split(key, 3), nnx.initializers.ones
        rngs = nnx.Rngs(key)
        return {
            "attention": nnx.MultiHeadAttention(2, 4, bias_init=ones, decode=False, rngs=rngs),
            "stacked": nnx.state(nnx.vmap(lambda k: nnx.LayerNorm(4, rngs=nnx.Rngs(k)))(keys)),
            "wide": eqx.nn.LayerNorm((2, 3), use_bias=False),
            "ln_1": {"weight": jnp.ones((2, 3))},
        }

    def predict(self, params, example, dropout):
        return example["x"] * sum(
            x.sum() for x in jax.tree.leaves(eqx.filter(params, eqx.is_array))
        )

    def losses(self, prediction, example):
        return {"zero": prediction}


class WrongShape(Linen):
    def predict(self, params, state, batch, context):
        return super().predict(params, state, {"x": batch["x"].repeat(2, -1)}, context)


class OldState(Linen):
    def predict(self, params, state, batch, context):
        return super().predict(params, state, batch, context)[0], state


class Centring(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.drop = nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.centre = nnx.Variable(jnp.ones(2))

    def __call__(self, x, training, adapts):
        if adapts:
            self.centre[...] = 0.9 * self.centre[...] + 0.1 * x
        return self.drop(self.linear(x - self.centre[...]), deterministic=not training)


class Scanned(OnImages, launcher.Task):
    """The scan passes along each layer's keys, and writes its variables back."""

    def __init__(self, adapts=False):
        self.adapts = adapts

    def init(self, key):
        return nnx.vmap(lambda key: Centring(nnx.Rngs(key)))(jax.random.split(key))

    def predict(self, layers, example, dropout):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def run(x, layer):
            return layer(x, dropout.enabled, self.adapts)

        return run(example["x"][0, :2, 0], layers)


class InParts(OnImages, launcher.Task):
    def __init__(self, model, adapts=None):
        self.adapts, self.num_layers = adapts, model["num_layers"]

    def init(self, key):
        keys = jax.random.split(key, self.num_layers)
        layers = nnx.vmap(lambda key: Centring(nnx.Rngs(key)))(keys)
        return {"first": Centring(nnx.Rngs(key)), "layers": layers, "last": {}}

    def first(self, params, carry, example, dropout):
        return params["first"](example["x"][0, :2, 0], dropout.enabled, self.adapts == "first")

    def layer(self, params, carry, example, dropout):
        return params(carry, dropout.enabled, self.adapts == "layer")

    def last(self, params, carry, example, dropout):
        return carry


class BareState(Nnx):
    def init_state(self, key):
        return jnp.zeros(())

    def predict(self, params, state, batch, context):
        return batch["x"][:, 0, :4, 0] @ params["out"]["kernel"][...], state + 1
