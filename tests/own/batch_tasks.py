"""Tasks in plain JAX whose examples see each other, or that use a task's optional methods."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import launcher
from launcher import BatchTask as Batched

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Rows:
    def examples(self, split):
        rng = np.random.default_rng(split == "train")
        rows = rng.normal(size=(64 if split == "train" else 21, 2, 4)).astype(np.float32)
        return [{"x": x, "pair": x + 0.3 * noise, "y": x.argmax()} for x, noise in rows]


class Pairs(Rows, Batched):
    """A contrastive loss, and a mixture of experts with Switch's balance loss over the batch."""

    def __init__(self, fault=None):
        self.fault = fault

    def init(self, key):
        shapes = {"encoder": (4, 8), "router": (4, 4), "experts": (4, 4, 4)}
        keys = dict(zip(shapes, jax.random.split(key, 3), strict=True))
        return {name: jax.random.normal(keys[name], shape) / 2 for name, shape in shapes.items()}

    def init_state(self, key):
        return {"load": jnp.zeros(4), "steps": 0 * jnp.int32(0), "least": jnp.array(jnp.inf)}

    def predict(self, params, state, batch, context):
        x = batch["x"] + 0.1 * context.training * jax.random.normal(context.key(), batch["x"].shape)
        x = 0.9 * x + 0.1 * jnp.roll(x, 1, axis=0)
        gates = jax.nn.softmax(x @ params["router"])
        chosen = jax.nn.one_hot(gates.argmax(-1), 4)
        prediction = {
            "similarities": (x @ params["encoder"]) @ (batch["pair"] @ params["encoder"]).T,
            "logits": jnp.einsum("be,bi,eio->bo", chosen * gates, x, params["experts"]),
            "balance": 4 * chosen.mean(0) @ gates.mean(0),
        }
        if self.fault == "log":
            prediction["logits"] += jnp.log(1.5 - context.step)
        load = gates if self.fault == "grows" else 0.5 * state["load"] + 0.5 * gates.mean(0)
        state = state | {"load": load, "steps": state["steps"] + 1}
        return prediction if self.fault == "no_pair" else (prediction, state)

    def losses(self, prediction, batch):
        rows = len(batch["y"])
        return {
            "match": cross_entropy(prediction["similarities"], jnp.arange(rows)),
            "class": cross_entropy(prediction["logits"], batch["y"]),
            "balance": jnp.full(() if self.fault == "scalar" else rows, prediction["balance"]),
        }

    def decode(self, prediction, batch):
        return batch["y"]

    def score(self, results):
        return {"rejoined": all(example["y"] == decoded for example, decoded in results)}


class Inherited(Pairs):
    pass


Unseen = type("Unseen", (Pairs,), {})


class Linear(Rows, launcher.Task):
    def init(self, key):
        return {"kernel": jax.random.normal(key, (4, 4)), "bias": jnp.zeros(4)}

    def predict(self, params, example, dropout):
        return example["x"] @ params["kernel"] + params["bias"]

    def losses(self, logits, example):
        return {"class": cross_entropy(logits, example["y"])}


class Measured(Linear):
    def __init__(self, name="accuracy"):
        self.name = name

    def metrics(self, logits, example, step):
        hit = logits.argmax() == example["y"]
        return {
            self.name: hit,
            "seen_step": step,
            "of_zeros": hit * (example["y"] == 0),
            "odd": 0 / logits[0] / 0,
        }

    def counts(self, example):
        return {"of_zeros": example["y"] == 0}

    def evaluate(self, params, state, context):
        (context.folder / "sample.txt").write_text(f"step {context.step}")
        return {"corner": params["kernel"][0, 0], "noise": jax.random.uniform(context.key())}


class OnlySampled(Measured):
    def examples(self, split):
        return super().examples(split) if split == "train" else None


class OwnGroupSize(Linear):
    def __init__(self, group_size):
        self.group_size = group_size


class Mixing(Linear):
    def __init__(self, how):
        self.how = how

    def collate(self, examples, shards):
        x, y = (np.stack([each[name] for each in examples]) for name in "xy")
        mixed = {"mixup": x + np.roll(x, 1, 0), "centred": x - x.mean(0), "alone": 2 * x}
        return {"x": mixed.get(self.how, x + np.random.default_rng().normal(size=x.shape)), "y": y}


class Gathering(Linear):
    def predict(self, params, example, dropout):
        return jax.lax.pmean(super().predict(params, example, dropout), "batch")


class Stopping(Linear):
    def predict(self, params, example, dropout):
        logits = super().predict(params, example, dropout)
        breakpoint()
        return logits


FREQUENCIES = 1e4 ** -(np.arange(8) / 8)
SURVIVAL = np.linspace(0.9999, 0.999, 8)


class Tables(launcher.Task):
    """Rotary frequencies and a noise schedule, beside a frozen layer."""

    def examples(self, split):
        return [{"position": 2047, "x": np.ones(8)}] * 16

    def init(self, key):
        base = {"kernel": jnp.eye(8), "b1": jnp.ones(8)}
        tables = {"frequencies": jnp.array(FREQUENCIES), "survival": jnp.array(SURVIVAL)}
        return {"base": base | tables, "head": jnp.ones(8)}

    def predict(self, params, example, dropout):
        base = params["base"]
        hidden = example["x"] @ base["kernel"] + base["b1"]
        return {
            "cosine": jnp.cos(example["position"] * base["frequencies"]),
            "noise": jnp.sqrt(1 - base["survival"]),
            "output": hidden @ params["head"],
            "bits": jnp.finfo(hidden.dtype).bits,
        }

    def losses(self, prediction, example):
        return {"all": prediction["output"]}

    def score(self, results):
        found = next(iter(results))[1]
        return {
            "cosine_error": np.abs(found["cosine"] - np.cos(2047 * FREQUENCIES)).max(),
            "noise_error": np.abs(found["noise"] - np.sqrt(1 - SURVIVAL)).max(),
            "bits": found["bits"],
        }


def only(learning_rate, prefix):
    """Trains the parameters whose names begin so."""

    def labels(params):
        return {name: name.startswith(prefix) for name in params}

    return optax.partition({True: optax.adam(learning_rate), False: optax.set_to_zero()}, labels)


def on_plateau(learning_rate):
    return optax.chain(optax.sgd(learning_rate), optax.contrib.reduce_on_plateau(patience=1))
