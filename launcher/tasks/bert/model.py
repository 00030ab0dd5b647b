"""Post-norm BERT, for one sequence.

Shapes: S positions, H width.
"""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from launcher.tasks.bert.settings import BertModelSettings
from launcher.tasks.dropout import Dropout
from launcher.tasks.layers import ACTIVATIONS, Attention, Dense, LayerNorm, truncated_normal


def activate(x: jax.Array, sizes: BertModelSettings) -> jax.Array:
    if sizes.activation == "leaky_relu":
        return jax.nn.leaky_relu(x, sizes.relu_leak)
    return ACTIVATIONS[sizes.activation](x)


def new_norm(sizes: BertModelSettings) -> LayerNorm:
    return LayerNorm.init(sizes.hidden_size, sizes.layer_norm_eps)


def position_table(key: jax.Array, sizes: BertModelSettings) -> jax.Array:
    width, rows = sizes.hidden_size, jnp.arange(sizes.max_positions)[:, None]
    if sizes.position_init == "cosine":
        # The product is reduced first, since a float32 cosine loses digits on a large angle.
        return 0.02 / 0.707 * jnp.cos(8 * jnp.pi * (rows * jnp.arange(width) % width) / width)
    if sizes.position_init == "sinusoid":
        half = (width + 1) // 2
        angles = rows * 10_000.0 ** (-jnp.arange(half) / max(half - 1, 1))
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)[:, :width]
    return truncated_normal(key, (sizes.max_positions, width), sizes.init_std)


class InputEmbedding(eqx.Module):
    """Adds positions, unless the host has, and segments to the word vectors."""

    positions: jax.Array | None  # [max_positions, H]
    segments: jax.Array | None  # [2, H]
    norm: LayerNorm
    dropout_rate: float = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, sizes: BertModelSettings, has_positions: bool) -> Self:
        first, second = jax.random.split(key)
        segments = truncated_normal(second, (2, sizes.hidden_size), sizes.init_std)
        return cls(
            positions=position_table(first, sizes) if has_positions else None,
            segments=segments if sizes.segments else None,
            norm=new_norm(sizes),
            dropout_rate=sizes.dropout,
        )

    def __call__(self, x_SH: jax.Array, segments_S: jax.Array, dropout: Dropout) -> jax.Array:
        if self.positions is not None:
            x_SH += self.positions[: len(x_SH)]
        if self.segments is not None:
            x_SH += jax.nn.one_hot(segments_S, 2, dtype=x_SH.dtype) @ self.segments
        return dropout(self.norm(x_SH), self.dropout_rate)


class EncoderLayer(eqx.Module):
    attention: Attention
    attention_norm: LayerNorm
    ff_in: Dense
    ff_out: Dense
    ff_norm: LayerNorm
    sizes: BertModelSettings = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, sizes: BertModelSettings) -> Self:
        keys, std = jax.random.split(key, 3), sizes.init_std
        width, ff_size = sizes.hidden_size, sizes.ff_size or 4 * sizes.hidden_size
        return cls(
            attention=Attention.init(
                keys[0], width, sizes.num_heads, sizes.attention_dropout, std, sizes.attention_bias
            ),
            attention_norm=new_norm(sizes),
            ff_in=Dense.init(keys[1], width, ff_size, std),
            ff_out=Dense.init(keys[2], ff_size, width, std),
            ff_norm=new_norm(sizes),
            sizes=sizes,
        )

    def __call__(self, x_SH: jax.Array, is_token_S: jax.Array, dropout: Dropout) -> jax.Array:
        attended_SH, _ = self.attention(x_SH, is_token_S, dropout)
        x_SH = self.attention_norm(x_SH + dropout(attended_SH, self.sizes.dropout))
        fed_SH = self.ff_out(activate(self.ff_in(x_SH), self.sizes))
        return self.ff_norm(x_SH + dropout(fed_SH, self.sizes.dropout))


def init_encoder(
    key: jax.Array, sizes: BertModelSettings, vocab_size: int, has_positions: bool = True
) -> dict[str, Any]:
    """The parameters of the parts that every BERT task has."""
    words, inputs, layers = jax.random.split(key, 3)
    table = truncated_normal(words, (vocab_size, sizes.hidden_size), sizes.init_std)
    init_layers = jax.vmap(lambda key: EncoderLayer.init(key, sizes))
    return {
        "word_embedding": {"table": table},
        "input_embedding": InputEmbedding.init(inputs, sizes, has_positions),
        "layers": init_layers(jax.random.split(layers, sizes.num_layers)),
    }


def init_classifier(key: jax.Array, sizes: BertModelSettings) -> dict[str, Dense]:
    """A head that makes a choice of two from the [CLS] position."""
    pooler, classifier = jax.random.split(key)
    width, std = sizes.hidden_size, sizes.init_std
    return {
        "pooler": Dense.init(pooler, width, width, std),
        "classifier": Dense.init(classifier, width, 2, std),
    }
