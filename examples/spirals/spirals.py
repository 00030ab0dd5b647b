"""A task of your own: which of several interleaved spirals does a point lie on?"""

import equinox as eqx
import jax
import numpy as np
import optax

import launcher


class Spirals(launcher.Task):
    def __init__(self, arms, points, width, dropout):
        self.arms, self.points, self.width, self.dropout = arms, points, width, dropout

    def examples(self, split):
        rng = np.random.default_rng(0 if split == "train" else 1)
        count = self.points if split == "train" else self.points // 4
        arms, radii = rng.integers(self.arms, size=count), rng.uniform(0.2, 2, count)
        angles = 2 * np.pi * arms / self.arms + 2 * radii + rng.normal(0, 0.15, count)
        points = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)
        return [{"point": point, "arm": arm} for point, arm in zip(points, arms, strict=True)]

    def init(self, key):
        keys = jax.random.split(key, 3)
        return {
            "first": eqx.nn.Linear(2, self.width, key=keys[0]),
            "second": eqx.nn.Linear(self.width, self.width, key=keys[1]),
            "output": eqx.nn.Linear(self.width, self.arms, key=keys[2]),
        }

    def predict(self, params, example, dropout):
        hidden = jax.nn.relu(params["first"](example["point"]))
        hidden = jax.nn.relu(params["second"](hidden))
        return params["output"](dropout(hidden, self.dropout))

    def losses(self, logits, example):
        return {"arm": optax.softmax_cross_entropy_with_integer_labels(logits, example["arm"])}

    def score(self, results):
        hits = [logits.argmax() == example["arm"] for example, logits in results]
        return {"accuracy": np.mean(hits)}
