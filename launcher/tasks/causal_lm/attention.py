"""Causal attention within packed documents, by a fused kernel where the device has one.

Shapes: S positions, T positions that are attended to, N query heads, K heads of keys and values,
G = N / K, D width of a head.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from launcher.tasks.layers import softmax
from launcher.tasks.target import current_target

KERNEL_BLOCK = 128  # both kernels need the length to be a multiple of this
# Without a kernel, longer sequences take their queries in blocks, and keep no scores.
MAX_PLAIN_LENGTH, QUERY_BLOCK = 1024, 512


def attend(
    query_NSD: jax.Array,
    key_KSD: jax.Array,
    value_KSD: jax.Array,
    segments_S: jax.Array,
    window: int | None,
) -> jax.Array:
    """Each position sees those of its own segment up to itself, and within the window."""
    target, length = current_target(), len(segments_S)
    window = window if window and window < length else None
    kernel: Any = {"gpu": None if window else flash, "tpu": splash}.get(target.platform)
    if kernel is None or length % KERNEL_BLOCK:
        return plain(query_NSD, key_KSD, value_KSD, segments_S, window)
    fused = target.by_heads(functools.partial(kernel, window=window), (True, True, True, False))
    return fused(query_NSD, key_KSD, value_KSD, segments_S)


def masked(
    query_NSD: jax.Array, key_KTD: jax.Array, value_KTD: jax.Array, is_seen_ST: jax.Array
) -> jax.Array:
    heads, length, width = query_NSD.shape
    # A group's queries are one long sequence to their keys, which are then never repeated.
    query_KXD = query_NSD.reshape(len(key_KTD), -1, width) * width**-0.5
    scores_KGST = (
        (query_KXD @ key_KTD.mT).astype(jnp.float32).reshape(len(key_KTD), -1, *is_seen_ST.shape)
    )
    weights_KGST = softmax(jnp.where(is_seen_ST, scores_KGST, jnp.finfo(jnp.float32).min))
    weights_KXT = weights_KGST.astype(value_KTD.dtype).reshape(len(key_KTD), -1, key_KTD.shape[1])
    return (weights_KXT @ value_KTD).reshape(heads, length, width)


def is_within_reach(
    query_places: jax.Array, key_places: jax.Array, window: int | None
) -> jax.Array:
    distances = query_places[:, None] - key_places
    return (distances >= 0) & (distances < window) if window else distances >= 0


def plain(
    query_NSD: jax.Array,
    key_KSD: jax.Array,
    value_KSD: jax.Array,
    segments_S: jax.Array,
    window: int | None,
) -> jax.Array:
    def of_queries(block: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        queries, own_places, own_segments = block
        is_seen = is_within_reach(own_places, places_S, window) & (
            own_segments[:, None] == segments_S
        )
        return masked(queries, key_KSD, value_KSD, is_seen)

    heads, length, width = query_NSD.shape
    places_S = jnp.arange(length)
    if length <= MAX_PLAIN_LENGTH:
        return of_queries((query_NSD, places_S, segments_S))
    size = max(n for n in range(1, QUERY_BLOCK + 1) if length % n == 0)
    queries = query_NSD.reshape(heads, -1, size, width).swapaxes(0, 1)
    blocks = queries, places_S.reshape(-1, size), segments_S.reshape(-1, size)
    return jax.lax.map(jax.checkpoint(of_queries), blocks).swapaxes(0, 1).reshape(query_NSD.shape)


def flash(
    query_NSD: jax.Array,
    key_KSD: jax.Array,
    value_KSD: jax.Array,
    segments_S: jax.Array,
    window: None,
    interpret: bool = False,
) -> jax.Array:
    """Pallas's kernel for GPUs. Unlike cuDNN's, it takes segments and float32."""
    from jax.experimental.pallas.ops.gpu import attention

    groups, width = len(query_NSD) // len(key_KSD), query_NSD.shape[-1]
    key_NSD, value_NSD = (jnp.repeat(each, groups, axis=0) for each in (key_KSD, value_KSD))
    # The blocks have to fit the GPU's shared memory.
    block = KERNEL_BLOCK if width * query_NSD.dtype.itemsize <= 128 else KERNEL_BLOCK // 2
    output = attention.mha(
        *(each.swapaxes(0, 1)[None] for each in (query_NSD, key_NSD, value_NSD)),
        segments_S[None],
        sm_scale=width**-0.5,
        causal=True,
        block_sizes=attention.BlockSizes(block, block, 32, 32, 32, 32),
        interpret=interpret,
    )
    return output[0].swapaxes(0, 1)


def splash(
    query_NSD: jax.Array,
    key_KSD: jax.Array,
    value_KSD: jax.Array,
    segments_S: jax.Array,
    window: int | None,
    interpret: bool = False,
) -> jax.Array:
    """Pallas's kernel for TPUs."""
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    heads, length, width = query_NSD.shape
    shape = length, length
    mask = kernels.LocalMask(shape, (window - 1, 0), 0) if window else kernels.CausalMask(shape)
    block = next(size for size in (512, 256, KERNEL_BLOCK) if length % size == 0)
    kernel = kernels.make_splash_mha_single_device(
        kernels.MultiHeadMask([mask] * heads),
        block_sizes=kernels.BlockSizes(block, block, block, block, block, block, block, block),
        interpret=interpret,
    )
    segments = kernels.SegmentIds(segments_S, segments_S)
    return kernel(query_NSD * width**-0.5, key_KSD, value_KSD, segments)
