"""Layers that the built-in models share, for one sequence.

Shapes: S positions, H width, N heads, D width of a head.
"""

import functools
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from launcher.tasks.dropout import Dropout

# Low enough to vanish in a softmax, and still finite in float16.
MASKED_SCORE = -1e4

# As a call with this name, it becomes one ONNX node.
softmax = jax.jit(jax.nn.softmax)


def gelu(x: jax.Array) -> jax.Array:
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_sigmoid": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "mish": jax.nn.mish,
    "swish": jax.nn.swish,
    "tanh": jnp.tanh,
    "identity": lambda x: x,
}


def truncated_normal(key: jax.Array, shape: tuple[int, ...], std: float) -> jax.Array:
    return std * jax.random.truncated_normal(key, -2, 2, shape)


def random_kernel(key: jax.Array, shape: tuple[int, ...], std: float | None) -> jax.Array:
    """A truncated normal kernel, or Glorot's uniform one if no deviation is given."""
    if std is None:
        return jax.nn.initializers.glorot_uniform()(key, shape)
    return truncated_normal(key, shape, std)


class Dense(eqx.Module):
    kernel: jax.Array  # [inputs, outputs]
    bias: jax.Array | None

    @classmethod
    def init(
        cls, key: jax.Array, inputs: int, outputs: int, std: float | None, has_bias: bool = True
    ) -> Self:
        return cls(
            random_kernel(key, (inputs, outputs), std), jnp.zeros(outputs) if has_bias else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.kernel
        return y if self.bias is None else y + self.bias


class LayerNorm(eqx.Module):
    scale: jax.Array
    bias: jax.Array
    eps: float = eqx.field(static=True)

    @classmethod
    def init(cls, width: int, eps: float) -> Self:
        return cls(jnp.ones(width), jnp.zeros(width), eps)

    def __call__(self, x: jax.Array) -> jax.Array:
        # A variance, and eps itself, are too small for half precision.
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        normal = (centred * jax.lax.rsqrt(variance + self.eps)).astype(x.dtype)
        return normal * self.scale + self.bias


class Attention(eqx.Module):
    qkv: Dense
    output: Dense
    num_heads: int = eqx.field(static=True)
    dropout_rate: float = eqx.field(static=True)

    @classmethod
    def init(
        cls, key: jax.Array, width: int, heads: int, dropout: float, std: float, has_bias: bool
    ) -> Self:
        first, second = jax.random.split(key)
        qkv = Dense.init(first, width, 3 * width, std, has_bias)
        return cls(qkv, Dense.init(second, width, width, std, has_bias), heads, dropout)

    def __call__(
        self, x_SH: jax.Array, is_token_S: jax.Array, dropout: Dropout
    ) -> tuple[jax.Array, jax.Array]:
        """The output, and the attention map."""
        split = self.qkv(x_SH).reshape(len(x_SH), 3, self.num_heads, -1)
        query_NSD, key_NSD, value_NSD = split.transpose(1, 2, 0, 3)
        scores_NSS = (query_NSD * query_NSD.shape[-1] ** -0.5) @ key_NSD.mT
        scores_NSS = jnp.where(is_token_S, scores_NSS.astype(jnp.float32), MASKED_SCORE)
        weights_NSS = dropout(softmax(scores_NSS).astype(x_SH.dtype), self.dropout_rate)
        mixed_SH = (weights_NSS @ value_NSD).transpose(1, 0, 2).reshape(len(x_SH), -1)
        return self.output(mixed_SH), weights_NSS


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    chosen = jnp.sum(logits * jax.nn.one_hot(labels, logits.shape[-1]), axis=-1)
    return jax.nn.logsumexp(logits, axis=-1) - chosen
