"""Two Linen encoders that learn to match views of a thing, against the batch's other things."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

import launcher


class TwoTowers(nn.Module):
    width: int

    @nn.compact
    def __call__(self, left, right, training):
        def encode(x):
            x = nn.Dropout(0.05, deterministic=not training)(nn.gelu(nn.Dense(self.width)(x)))
            x = nn.Dense(self.width)(x)
            return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

        sharpness = jnp.exp(self.param("log_sharpness", nn.initializers.constant(2.0), ()))
        return sharpness * encode(left) @ encode(right).T


class Contrastive(launcher.BatchTask):
    def __init__(self, features, width, pairs):
        self.features, self.pairs, self.model = features, pairs, TwoTowers(width)

    def stream(self, split, shard, shards, seed):
        """A generator. A Grain or Hugging Face dataset would also resume without a replay."""
        views = np.random.default_rng(0).normal(size=(2, 8, self.features))
        rng = np.random.default_rng([split == "train", shard, seed])
        for _ in range(self.pairs // shards if split == "train" else 256):
            left, right = np.tanh(rng.normal(size=8) @ views) + rng.normal(0, 0.1, (2, 1))
            yield {"left": left, "right": right}

    def init(self, key):
        blank = jnp.ones((1, self.features))
        return self.model.init(key, blank, blank, training=False)["params"]

    def predict(self, params, state, batch, context):
        similarities = self.model.apply(
            {"params": params},
            batch["left"],
            batch["right"],
            context.training,
            rngs={"dropout": context.key()},
        )
        return similarities, state

    def losses(self, similarities, batch):
        partners = jnp.arange(len(similarities))
        return {
            "left": optax.softmax_cross_entropy_with_integer_labels(similarities, partners),
            "right": optax.softmax_cross_entropy_with_integer_labels(similarities.T, partners),
        }

    def metrics(self, similarities, batch):
        return {"recall": similarities.argmax(axis=1) == jnp.arange(len(similarities))}
