"""The Flax example's training as one would write it by hand, with no launcher."""

import functools
import itertools
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

sys.path.append(str(Path(__file__).parents[2] / "examples" / "flax_classifier"))
from classifier import Classifier

task = Classifier(images=4096, size=int(sys.argv[1]), classes=6, width=32)
images, labels = (
    np.stack([x[name] for x in task.examples("train")]) for name in ("image", "label")
)
graph, params, state = task.split(jax.random.key(0))
rate = optax.warmup_cosine_decay_schedule(0, 0.01, 100, 1000)
optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, weight_decay=0.01))
ema = optax.ema(0.99)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(carry, x, y):
    def loss_of(params, state):
        model = nnx.merge(graph, params, state, copy=True)
        logits = model(x)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return loss, (nnx.split(model, nnx.Param, ...)[2], (logits.argmax(-1) == y).mean())

    params, state, moments, average = structure.unflatten(carry)
    (loss, (state, accuracy)), gradients = jax.value_and_grad(loss_of, has_aux=True)(params, state)
    updates, moments = optimizer.update(gradients, moments, params)
    params = optax.apply_updates(params, updates)
    return jax.tree.leaves((params, state, moments, ema.update(params, average)[1])), loss, accuracy


# Flat, since walking NNX's containers at every call would slow the loop down.
carry, structure = jax.tree.flatten((params, state, optimizer.init(params), ema.init(params)))
rng = np.random.default_rng(0)
epochs = (rng.permutation(len(labels)).reshape(-1, 64) for _ in itertools.count())
for step, rows in enumerate(itertools.chain.from_iterable(epochs)):
    carry, loss, accuracy = train_step(carry, images[rows], labels[rows])
    if step % 10 == 0:
        print(f"step {step}  loss {loss:.4f}  accuracy {accuracy:.3f}", flush=True)
