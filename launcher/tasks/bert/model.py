"""Standard post-norm BERT, for one sequence.

Shapes: S positions, H width, V vocabulary, N heads, D width of a head.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from launcher.config.task import BertModelSettings
from launcher.tasks.dropout import Dropout

# Low enough to vanish in a softmax, and still finite in float16.
MASKED_SCORE = -1e4


def random_matrix(key: jax.Array, rows: int, columns: int, std: float) -> jax.Array:
    return std * jax.random.truncated_normal(key, -2, 2, (rows, columns))


def gelu(x: jax.Array) -> jax.Array:
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


class Dense(eqx.Module):
    kernel: jax.Array  # [inputs, outputs]
    bias: jax.Array

    @classmethod
    def init(cls, key: jax.Array, inputs: int, outputs: int, std: float) -> Self:
        return cls(random_matrix(key, inputs, outputs, std), jnp.zeros(outputs))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.kernel + self.bias


class LayerNorm(eqx.Module):
    scale: jax.Array
    bias: jax.Array
    eps: float = eqx.field(static=True)

    @classmethod
    def init(cls, sizes: BertModelSettings) -> Self:
        return cls(jnp.ones(sizes.hidden_size), jnp.zeros(sizes.hidden_size), sizes.layer_norm_eps)

    def __call__(self, x: jax.Array) -> jax.Array:
        # A variance, and eps itself, are too small for half precision.
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        normal = (centred * jax.lax.rsqrt(variance + self.eps)).astype(x.dtype)
        return normal * self.scale + self.bias


class InputEmbedding(eqx.Module):
    """Adds positions and segments to the word vectors."""

    positions: jax.Array  # [max_positions, H]
    segments: jax.Array  # [2, H]
    norm: LayerNorm
    dropout_rate: float = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, sizes: BertModelSettings) -> Self:
        first, second = jax.random.split(key)
        return cls(
            positions=random_matrix(first, sizes.max_positions, sizes.hidden_size, sizes.init_std),
            segments=random_matrix(second, 2, sizes.hidden_size, sizes.init_std),
            norm=LayerNorm.init(sizes),
            dropout_rate=sizes.dropout,
        )

    def __call__(self, words_SH: jax.Array, segments_S: jax.Array, dropout: Dropout) -> jax.Array:
        segments_SH = jax.nn.one_hot(segments_S, 2, dtype=words_SH.dtype) @ self.segments
        total_SH = words_SH + self.positions[: len(words_SH)] + segments_SH
        return dropout(self.norm(total_SH), self.dropout_rate)


class Attention(eqx.Module):
    qkv: Dense
    output: Dense
    num_heads: int = eqx.field(static=True)
    dropout_rate: float = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, sizes: BertModelSettings) -> Self:
        first, second = jax.random.split(key)
        width, std = sizes.hidden_size, sizes.init_std
        return cls(
            qkv=Dense.init(first, width, 3 * width, std),
            output=Dense.init(second, width, width, std),
            num_heads=sizes.num_heads,
            dropout_rate=sizes.attention_dropout,
        )

    def __call__(self, x_SH: jax.Array, is_token_S: jax.Array, dropout: Dropout) -> jax.Array:
        split = self.qkv(x_SH).reshape(len(x_SH), 3, self.num_heads, -1)
        query_NSD, key_NSD, value_NSD = split.transpose(1, 2, 0, 3)
        scores_NSS = (query_NSD * query_NSD.shape[-1] ** -0.5) @ key_NSD.mT
        scores_NSS = jnp.where(is_token_S, scores_NSS.astype(jnp.float32), MASKED_SCORE)
        weights_NSS = dropout(jax.nn.softmax(scores_NSS).astype(x_SH.dtype), self.dropout_rate)
        return self.output((weights_NSS @ value_NSD).transpose(1, 0, 2).reshape(x_SH.shape))


class EncoderLayer(eqx.Module):
    attention: Attention
    attention_norm: LayerNorm
    ff_in: Dense
    ff_out: Dense
    ff_norm: LayerNorm
    dropout_rate: float = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, sizes: BertModelSettings) -> Self:
        keys = jax.random.split(key, 3)
        width, ff_size = sizes.hidden_size, sizes.ff_size or 4 * sizes.hidden_size
        return cls(
            attention=Attention.init(keys[0], sizes),
            attention_norm=LayerNorm.init(sizes),
            ff_in=Dense.init(keys[1], width, ff_size, sizes.init_std),
            ff_out=Dense.init(keys[2], ff_size, width, sizes.init_std),
            ff_norm=LayerNorm.init(sizes),
            dropout_rate=sizes.dropout,
        )

    def __call__(self, x_SH: jax.Array, is_token_S: jax.Array, dropout: Dropout) -> jax.Array:
        attended_SH = self.attention(x_SH, is_token_S, dropout)
        x_SH = self.attention_norm(x_SH + dropout(attended_SH, self.dropout_rate))
        fed_SH = self.ff_out(gelu(self.ff_in(x_SH)))
        return self.ff_norm(x_SH + dropout(fed_SH, self.dropout_rate))


def init_encoder(key: jax.Array, sizes: BertModelSettings, vocab_size: int) -> dict[str, object]:
    """The parameters of the parts that every BERT task has."""
    words, inputs, layers = jax.random.split(key, 3)
    init_layers = jax.vmap(lambda key: EncoderLayer.init(key, sizes))
    return {
        "word_embedding": {
            "table": random_matrix(words, vocab_size, sizes.hidden_size, sizes.init_std)
        },
        "input_embedding": InputEmbedding.init(inputs, sizes),
        "layers": init_layers(jax.random.split(layers, sizes.num_layers)),
    }


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    chosen = jnp.sum(logits * jax.nn.one_hot(labels, logits.shape[-1]), axis=-1)
    return jax.nn.logsumexp(logits, axis=-1) - chosen
