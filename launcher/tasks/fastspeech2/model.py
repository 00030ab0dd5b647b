"""FastSpeech2's modules, for one utterance.

Shapes: S tokens, T frames, L either, H width, M mel bins.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from launcher.tasks.dropout import Dropout
from launcher.tasks.fastspeech2.settings import (
    BlockSettings,
    FastSpeech2ModelSettings,
    PredictorSettings,
)
from launcher.tasks.layers import ACTIVATIONS, Attention, Dense, LayerNorm, random_kernel


def masked(x: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask.reshape(-1, *[1] * (x.ndim - 1)), x, 0)


def with_positions(x_LH: jax.Array, mask_L: jax.Array) -> jax.Array:
    """Add sinusoidal positions, which count from 1. Padding gets none."""
    length, width = x_LH.shape
    columns = np.arange(width)
    angles = np.arange(1, length + 1)[:, None] / 10_000 ** (2 * (columns // 2) / width)
    table_LH = np.where(columns % 2, np.cos(angles), np.sin(angles))
    return x_LH + masked(jnp.asarray(table_LH, x_LH.dtype), mask_L)


def regulate_length(x_SH: jax.Array, durations_S: jax.Array, frames: int) -> jax.Array:
    """Each token, repeated for its duration. As a product, its gradient sums over the frames."""
    ends_S, frame_T1 = jnp.cumsum(durations_S), jnp.arange(frames)[:, None]
    covers_TS = (frame_T1 >= ends_S - durations_S) & (frame_T1 < ends_S)
    return covers_TS.astype(x_SH.dtype) @ x_SH


class Conv(eqx.Module):
    kernel: jax.Array  # [size, inputs, outputs]
    bias: jax.Array

    @classmethod
    def init(cls, key: jax.Array, size: int, inputs: int, outputs: int, std: float | None) -> Self:
        return cls(random_kernel(key, (size, inputs, outputs), std), jnp.zeros(outputs))

    def __call__(self, x_LH: jax.Array) -> jax.Array:
        # As one product: XLA's own convolution has a far slower gradient on a CPU.
        size, length = len(self.kernel), len(x_LH)
        padded = jnp.pad(x_LH, [((size - 1) // 2, size // 2), (0, 0)])
        shifts = jnp.concatenate([padded[shift : shift + length] for shift in range(size)], axis=1)
        return shifts @ self.kernel.reshape(-1, len(self.bias)) + self.bias


class Block(eqx.Module):
    attention: Attention
    attention_norm: LayerNorm
    ff_in: Conv
    ff_out: Conv
    ff_norm: LayerNorm
    activation: str = eqx.field(static=True)
    dropout_rate: float = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, own: BlockSettings, sizes: FastSpeech2ModelSettings) -> Self:
        keys, width, std = jax.random.split(key, 3), own.hidden_size, sizes.init_std
        return cls(
            attention=Attention.init(
                keys[0], width, own.num_heads, sizes.attention_dropout, std, True
            ),
            attention_norm=LayerNorm.init(width, sizes.layer_norm_eps),
            ff_in=Conv.init(keys[1], own.kernel_size, width, own.ff_size, std),
            ff_out=Conv.init(keys[2], own.kernel_size, own.ff_size, width, std),
            ff_norm=LayerNorm.init(width, sizes.layer_norm_eps),
            activation=own.activation,
            dropout_rate=sizes.dropout,
        )

    def __call__(
        self, x_LH: jax.Array, mask_L: jax.Array, dropout: Dropout
    ) -> tuple[jax.Array, jax.Array]:
        """The output, and the attention map."""
        attended_LH, attention = self.attention(x_LH, mask_L, dropout)
        x_LH = masked(self.attention_norm(x_LH + dropout(attended_LH, self.dropout_rate)), mask_L)
        wide = ACTIVATIONS[self.activation](masked(self.ff_in(x_LH), mask_L))
        fed_LH = masked(self.ff_out(wide), mask_L)
        return masked(self.ff_norm(x_LH + dropout(fed_LH, self.dropout_rate)), mask_L), attention


def _convs_and_norms(
    key: jax.Array, size: int, widths: list[int], eps: float
) -> tuple[list[Conv], list[LayerNorm]]:
    keys = jax.random.split(key, len(widths) - 1)
    convs = [Conv.init(keys[n], size, widths[n], widths[n + 1], None) for n in range(len(keys))]
    return convs, [LayerNorm.init(width, eps) for width in widths[1:]]


class Predictor(eqx.Module):
    """Predicts one number for each token: its duration, pitch or energy."""

    convs: list[Conv]
    norms: list[LayerNorm]
    output: Dense
    dropout_rate: float = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, own: PredictorSettings, sizes: FastSpeech2ModelSettings) -> Self:
        first, second = jax.random.split(key)
        widths = [sizes.encoder.hidden_size] + [own.filters] * own.num_layers
        convs, norms = _convs_and_norms(first, own.kernel_size, widths, sizes.layer_norm_eps)
        return cls(convs, norms, Dense.init(second, own.filters, 1, None), own.dropout)

    def __call__(self, x_SH: jax.Array, is_token_S: jax.Array, dropout: Dropout) -> jax.Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x_SH = dropout(norm(jax.nn.relu(conv(x_SH))), self.dropout_rate)
        return masked(self.output(x_SH)[:, 0], is_token_S)


class Postnet(eqx.Module):
    convs: list[Conv]
    norms: list[LayerNorm]
    dropout_rate: float = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, sizes: FastSpeech2ModelSettings) -> Self:
        own = sizes.postnet
        widths = [sizes.num_mels, *[own.filters] * (own.num_layers - 1), sizes.num_mels]
        return cls(
            *_convs_and_norms(key, own.kernel_size, widths, sizes.layer_norm_eps), own.dropout
        )

    def __call__(self, x_TM: jax.Array, is_frame_T: jax.Array, dropout: Dropout) -> jax.Array:
        for count, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True), 1):
            x_TM = norm(conv(x_TM))
            x_TM = dropout(x_TM if count == len(self.convs) else jnp.tanh(x_TM), self.dropout_rate)
        return masked(x_TM, is_frame_T)
