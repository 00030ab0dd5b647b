"""Small tasks whose right answers are known, written as a user would write them."""

import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np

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
        indices = [example["index"] for example, _ in results]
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


def halving(learning_rate, period):
    return lambda step: learning_rate / 2 ** (step // period)
