"""Tasks whose best evaluation is known in advance."""

import jax.numpy as jnp

import launcher


class Overshoot(launcher.Task):
    """Plain SGD raises w by the rate at each step. The held-out data wants w = 1."""

    def examples(self, split):
        return [{"is_held_out": float(split == "eval")}] * 16

    def init(self, key):
        return {"w": jnp.zeros(1)}

    def predict(self, params, example, dropout):
        return params["w"][0] + 0 * example["is_held_out"]

    def losses(self, w, example):
        return {"loss": jnp.where(example["is_held_out"], (w - 1) ** 2, -w)}

    def score(self, results):
        w = float(next(iter(results))[1])
        (results.folder / "w.txt").write_text(str(w))
        return {"w": w, "accuracy": 1 - abs(w - 1)}


class Taught(Overshoot):
    """It keeps the source's weight as a teacher, which shapes the loss."""

    def import_weights(self, tensors):
        self.teacher = float(tensors["w"][0])
        return tensors

    def losses(self, w, example):
        return {"loss": (w - 3 * self.teacher) ** 2}
