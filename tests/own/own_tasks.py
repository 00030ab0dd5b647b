"""Small tasks whose right answers are known, written as a user would write them."""

import os
import signal
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import launcher


class Line(launcher.Task):
    """Linear regression with dropout. `poison` is an example whose target is infinite."""

    def __init__(self, size, dropout, poison, pause_seconds, fault):
        self.size, self.dropout, self.poison = size, dropout, poison
        self.pause_seconds, self.fault = pause_seconds, fault

    def examples(self, split):
        rng = np.random.default_rng(split == "eval")
        inputs = rng.normal(size=(self.size if split == "train" else 21, 4))
        targets = inputs @ [1.0, -2.0, 0.5, 3.0]
        if self.poison is not None and split == "train":
            targets[self.poison] = np.inf
        return [
            {"x": x, "y": y, "index": i}
            for i, (x, y) in enumerate(zip(inputs, targets, strict=True))
        ]

    def augment(self, example, rng):
        time.sleep(self.pause_seconds)
        if example["index"] == 40 and self.fault == "raise":
            raise ZeroDivisionError("example 40 is cursed")
        if example["index"] == 40 and self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if example["index"] == 40 and self.fault == "hang":
            time.sleep(600)
        return example

    def init(self, key):
        rows = 5 if self.fault == "shape" else 4
        return {"kernel": jax.random.normal(key, (rows, 1)), "bias": jnp.zeros(1), "act": jnp.sum}

    def predict(self, params, example, dropout):
        return params["act"](
            dropout(example["x"], self.dropout) @ params["kernel"] + params["bias"]
        )

    def losses(self, prediction, example):
        return {"squared": (prediction - example["y"]) ** 2}

    def score(self, results):
        key = "idnex" if self.fault == "score" else "index"
        indices = [example[key] for example, _ in results]
        if self.fault == "list":
            return {"seen": indices}
        return {"seen": len(indices), "in_order": indices == sorted(set(indices))}


class GivenGradients(launcher.Task):
    """Example t has the gradient gradients[t], whatever the weights are."""

    def __init__(self, start, gradients):
        self.start, self.gradients = start, gradients

    def examples(self, split):
        return self.gradients if split == "train" else None

    def init(self, key):
        return {name: jnp.array(values, jnp.float32) for name, values in self.start.items()}

    def predict(self, params, example, dropout):
        return sum(jnp.sum(params[name] * example[name]) for name in params)

    def losses(self, prediction, example):
        return {"loss": prediction}


def die_after_the_step(attempt):
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_the_second_save():
    """Once its pieces are written, and only while there is a file `.doomed`."""
    from launcher.trainer.checkpoints import array_store

    save, folders = array_store.save, []

    def save_and_die(folder, *others):
        save(folder, *others)
        folders.append(folder)
        if len(folders) == 2 and Path(".doomed").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    array_store.save = save_and_die


class Stack(launcher.Task):
    """A small layered model with a tied table, and a mask of booleans in its carry.

    With the fault `log`, layer 2 makes a NaN of example 46.
    """

    def __init__(self, model, fault):
        self.depth, self.width, self.fault = model["num_layers"], model["width"], fault
        if fault == "kill_between_steps" and os.environ.get("PMI_RANK") == "1":
            from launcher.workers.attempt import Attempt

            Attempt.check_in = die_after_the_step
        if fault == "kill_in_a_save" and os.environ.get("PMI_RANK") == "1":
            die_in_the_second_save()

    def examples(self, split):
        return range(64) if split == "train" else range(1000, 1013)

    def augment(self, number, rng):
        rank = os.environ.get("PMI_RANK") or os.environ.get("SLURM_PROCID")
        if folder := os.environ.get("NOTE_READS_IN"):
            with Path(folder, f"reads-{rank}").open("a") as notes:
                print(number, file=notes)
        if rank == "1" and number == 46 and self.fault == "raise":
            raise ZeroDivisionError("example 46 is cursed")
        if rank == "1" and number == 46 and self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        is_training = threading.current_thread() is not threading.main_thread()
        if rank == "1" and number == 4 and self.fault == "slow" and is_training:
            self.fault = None
            time.sleep(33)  # Gloo waits 30 seconds for a new connection
        tokens = rng.integers(32, size=8)
        return {"tokens": tokens, "length": 3 + number % 6, "id": number, "name": f"n°{number}"}

    def init(self, key):
        table, layers = jax.random.split(key)
        signs = {"sign": jnp.ones(self.depth).at[2].set(-1)} if self.fault == "log" else {}
        return {
            "embed": jax.random.normal(table, (32, self.width)) / 4,
            "layers": {
                **signs,
                "kernel": jax.random.normal(layers, (self.depth, self.width, self.width)) / 4,
                "bias": jnp.zeros((self.depth, self.width)),
            },
            "head": {"bias": jnp.zeros(32)},
        }

    def axes(self):
        return {
            "embed": ("vocab", None),
            "layers.*.kernel": (None, "mlp"),
            "layers.*.bias": ["mlp"],
        }

    def embed(self, params, carry, example, dropout):
        x = dropout(params["embed"][example["tokens"]], 0.1)
        return {"x": x, "mask": jnp.arange(8) < example["length"]}

    def layer(self, params, carry, example, dropout):
        change = jnp.tanh(carry["x"] @ params["kernel"] + params["bias"])
        if self.fault == "log":
            change += 0 * jnp.log(jnp.where(example["id"] == 46, params["sign"], 1))
        return carry | {"x": carry["x"] + dropout(change, 0.1) * carry["mask"][:, None]}

    def head(self, params, carry, example, dropout):
        logits = carry["x"] @ params["embed"].T + params["head"]["bias"]
        return {"logits": logits, "mask": carry["mask"], "id": example["id"]}

    def losses(self, prediction, example):
        scores = jax.nn.log_softmax(prediction["logits"]) * jax.nn.one_hot(
            example["tokens"][::-1], 32
        )
        return {"word": -jnp.sum(scores.sum(-1) * prediction["mask"])}

    def counts(self, example):
        return {"word": example["length"]}

    def score(self, results):
        names = [(example["name"], f"n°{output['id']}") for example, output in results]
        return {"rejoined": names == [(f"n°{number}",) * 2 for number in self.examples("eval")]}


class Fields(launcher.Task):
    """Numbered rows with one odd field, or an odd way of collating them."""

    def __init__(self, odd):
        self.odd = odd

    def examples(self, split):
        return [{"ids": number} | self.extra(number) for number in range(64)]

    def extra(self, number):
        return {
            "dynamic": {"d": np.ones(1 + number % 2)},
            "string": {"text": "words"},
            "huge": {"uid": 2**33 + number},
            "sparse": {"sp": scipy.sparse.csr_array(np.eye(3)[[number % 3]])},
        }.get(self.odd, {})

    def init(self, key):
        return jnp.zeros(())

    def predict(self, params, example, dropout):
        return params + example["ids"]

    def losses(self, prediction, example):
        return {"loss": prediction}


class Filtered(Fields):
    def extra(self, number):
        dense, sparse = np.ones(3), scipy.sparse.csr_array(np.eye(3)[[number % 3]])
        keys = {"bucket_keys": dense, "my_bucket_keys": dense, "bucket_keys_x": dense}
        return keys | {"src": {"bucket_keys": dense, "text": "words", "w": dense}, "sp": sparse}

    def lookup(self, sparse):
        return {f"looked_up_{name}": (x @ np.array([10, 20, 30]))[0] for name, x in sparse.items()}


class Collated(Fields):
    def collate(self, examples, shards):
        ids = np.array([example["ids"] for example in examples])
        pieces = [{"ids": piece} for piece in np.split(ids, shards)]
        return {
            "sharded": pieces,
            "too_few": pieces[1:],
            "too_many": pieces * 2,
            "unlike": [*pieces[1:], {"other": ids}],
            "scalar": {"ids": ids, "s": 1.0},
            "short": {"ids": ids[1:]},
        }[self.odd]


def halving(learning_rate, period):
    return lambda step: learning_rate / 2 ** (step // period)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))


class Unlowerable(Line):
    def predict(self, params, example, dropout):
        x = example["x"] * params["kernel"][:, 0]
        if self.fault == "sort":
            x = jnp.sort(x)
        if self.fault == "own_gradient":
            x = reversed_gradient(x)
        if self.fault == "noise" and dropout.enabled:
            x += jax.random.normal(dropout.key(), x.shape)
        return x.sum() + params["bias"][0]


class Words(launcher.Task):
    """Padded sequences. `claimed_width` adds a product that counts as work, and is never run."""

    def __init__(self, is_masked=True, claimed_width=1, least=2, is_noisy=False, block=1):
        self.is_masked, self.claimed_width = is_masked, claimed_width
        self.least, self.is_noisy, self.block = least, is_noisy, block

    def examples(self, split):
        rng = np.random.default_rng(split == "train")
        return [
            {"ids": rng.integers(9, size=64), "pairs": rng.normal(size=(64, 64)), "count": count}
            for count in [self.least, *rng.integers(2, 30, size=31)]
        ]

    def init(self, key):
        return {"table": jax.random.normal(key, (9, 4)), "odd": jnp.ones(3)}

    def predict(self, params, example, dropout):
        unused = jnp.ones((self.claimed_width, 16))
        unused @ unused.T
        is_word = jnp.arange(len(example["ids"])) < example["count"]
        words = dropout(params["table"][example["ids"].reshape(-1, self.block).ravel()], 0.1)
        pairs = example["pairs"]
        if self.is_noisy and dropout.enabled:
            pairs += jax.random.normal(dropout.key(), pairs.shape)
        mixed = pairs @ (words * (is_word[:, None] | (not self.is_masked)))
        total = jnp.where(is_word[:, None], mixed, 0).sum()
        return total / jnp.maximum(example["count"], 1) * params["odd"].mean()

    def losses(self, prediction, example):
        return {"square": (prediction - 1) ** 2}
