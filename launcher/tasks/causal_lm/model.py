"""A pre-norm decoder with rotary positions and grouped queries, for one sequence.

Shapes: S positions, H width, V vocabulary, N query heads, K heads of keys and values, D width of a
head.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from launcher.tasks.causal_lm.model_settings import DecoderSettings
from launcher.tasks.causal_lm.settings import LoraSettings

# The loss takes the positions in chunks, each with at most so many logits.
MAX_LOGITS = 2**24

# From rotated queries and keys, and values, to what each query head has gathered.
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class Linear(eqx.Module):
    kernel: jax.Array  # [inputs, outputs]
    bias: jax.Array | None
    lora_a: jax.Array | None  # [inputs, rank]
    lora_b: jax.Array | None  # [rank, outputs]
    lora_scale: float = eqx.field(static=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.kernel
        if self.lora_a is not None and self.lora_b is not None:
            y += (x @ self.lora_a * self.lora_scale) @ self.lora_b
        return y if self.bias is None else y + self.bias


class RmsNorm(eqx.Module):
    scale: jax.Array
    eps: float = eqx.field(static=True)

    @classmethod
    def init(cls, sizes: DecoderSettings) -> Self:
        return cls(jnp.ones(sizes.hidden_size), sizes.norm_eps)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normal = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return normal.astype(x.dtype) * self.scale


class DecoderLayer(eqx.Module):
    attention_norm: RmsNorm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: RmsNorm
    gate: Linear
    up: Linear
    down: Linear
    sizes: DecoderSettings = eqx.field(static=True)

    @classmethod
    def init(cls, key: jax.Array, sizes: DecoderSettings, lora: LoraSettings) -> Self:
        width, wide = sizes.hidden_size, sizes.ff_width
        queries, keys = (count * sizes.head_width for count in (sizes.num_heads, sizes.kv_heads))
        has_qkv_bias = sizes.attention_bias or sizes.architecture == "qwen2"
        forms = {
            "query": (width, queries, has_qkv_bias),
            "key": (width, keys, has_qkv_bias),
            "value": (width, keys, has_qkv_bias),
            "output": (queries, width, sizes.attention_bias),
            "gate": (width, wide, sizes.mlp_bias),
            "up": (width, wide, sizes.mlp_bias),
            "down": (wide, width, sizes.mlp_bias),
        }

        def linear(name: str, key: jax.Array) -> Linear:
            (inputs, outputs, has_bias), (first, second) = forms[name], jax.random.split(key)
            down = up = None
            if lora.rank and name in lora.targets:
                down = jax.random.uniform(second, (inputs, lora.rank), minval=-1) * inputs**-0.5
                up = jnp.zeros((lora.rank, outputs))
            kernel = sizes.init_std * jax.random.normal(first, (inputs, outputs))
            return Linear(kernel, jnp.zeros(outputs) if has_bias else None, down, up, lora.scale)

        own_keys = jax.random.split(key, len(forms))
        linears: dict[str, Any] = dict(zip(forms, map(linear, forms, own_keys), strict=True))
        norm = RmsNorm.init(sizes)
        return cls(**linears, attention_norm=norm, mlp_norm=norm, sizes=sizes)

    def __call__(self, x_SH: jax.Array, positions_S: jax.Array, attend: Attend) -> jax.Array:
        def heads(linear: Linear) -> jax.Array:
            return linear(normal_SH).reshape(len(x_SH), -1, self.sizes.head_width).swapaxes(0, 1)

        normal_SH = self.attention_norm(x_SH)
        query_NSD, key_KSD = (
            rotate(heads(x), positions_S, self.sizes) for x in (self.query, self.key)
        )
        mixed_NSD = attend(query_NSD, key_KSD, heads(self.value))
        x_SH += self.output(mixed_NSD.swapaxes(0, 1).reshape(len(x_SH), -1))
        normal_SH = self.mlp_norm(x_SH)
        return x_SH + self.down(jax.nn.silu(self.gate(normal_SH)) * self.up(normal_SH))


def init_decoder(
    key: jax.Array, sizes: DecoderSettings, lora: LoraSettings, vocab_size: int
) -> dict[str, Any]:
    def table(key: jax.Array) -> jax.Array:
        return sizes.init_std * jax.random.normal(key, (vocab_size, sizes.hidden_size))

    words, head, layers = jax.random.split(key, 3)
    init_layers = jax.vmap(lambda key: DecoderLayer.init(key, sizes, lora))
    return {
        "embedding": {"table": table(words)},
        "layers": init_layers(jax.random.split(layers, sizes.num_layers)),
        "head": {
            "norm": RmsNorm.init(sizes),
            "table": None if sizes.tie_embeddings else table(head),
        },
    }


def output_table(params: Any) -> jax.Array:
    own = params["head"]["table"]
    return params["embedding"]["table"] if own is None else own


def rotate(x_NSD: jax.Array, positions_S: jax.Array, sizes: DecoderSettings) -> jax.Array:
    """Turn each pair of a head's first and second half by its angle, in float32."""
    frequencies, gain = rotary_frequencies(sizes)
    angles = positions_S[:, None].astype(jnp.float32) * frequencies.astype(np.float32)
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    first, second = jnp.split(x_NSD.astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x_NSD.dtype)


def rotary_frequencies(sizes: DecoderSettings) -> tuple[np.ndarray, float]:
    """Each pair's angle per position, and a gain on queries and keys."""
    pairs, scaling = np.arange(sizes.head_width // 2), sizes.rope_scaling
    plain = sizes.rope_theta ** (-2 * pairs / sizes.head_width)
    if scaling is None:
        return plain, 1.0
    # A pair that turns often within the first context keeps its speed, and a slow one is stretched.
    context, kept, gain = scaling.original_max_position_embeddings or 0, np.zeros_like(plain), 1.0
    if scaling.rope_type == "llama3":
        bounds = [scaling.low_freq_factor or 0, scaling.high_freq_factor or 0]
        kept = np.interp(context * plain / math.tau, bounds, [0, 1])
    elif scaling.rope_type == "yarn":
        fast, slow = (
            len(pairs) * math.log(context / (turns * math.tau), sizes.rope_theta)
            for turns in (scaling.beta_fast or 32, scaling.beta_slow or 1)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), sizes.head_width - 1)
        kept = 1 - np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        gain = scaling.attention_factor or 1 + 0.1 * math.log(scaling.factor)
    return plain * (kept + (1 - kept) / scaling.factor), gain


def logits_of(x_SH: jax.Array, table_VH: jax.Array) -> jax.Array:
    return jnp.matmul(x_SH, table_VH.T, preferred_element_type=jnp.float32)


def token_losses(x_SH: jax.Array, table_VH: jax.Array, labels_S: jax.Array) -> jax.Array:
    """The cross-entropy at each position, and 0 where the label is negative.

    Only one chunk's logits exist at a time, and the backward pass computes them again.
    """

    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits, labels = logits_of(chunk[0], table_VH), chunk[1]
        chosen = jnp.where(labels[:, None] == jnp.arange(len(table_VH)), logits, 0).sum(-1)
        return jnp.where(labels >= 0, jax.nn.logsumexp(logits, axis=-1) - chosen, 0)

    length = len(labels_S)
    if (count := math.ceil(length * len(table_VH) / MAX_LOGITS)) == 1:
        return of_chunk((x_SH, labels_S))
    padding = -length % count
    x_SH, labels_S = jnp.pad(x_SH, ((0, padding), (0, 0))), jnp.pad(labels_S, (0, padding))
    chunks = x_SH.reshape(count, -1, x_SH.shape[-1]), labels_S.reshape(count, -1)
    return jax.lax.map(jax.checkpoint(of_chunk), chunks).reshape(-1)[:length]
