"""Continuing prompts, a token at a time, with a cache of keys and values.

Shapes: L layers, K heads of keys and values, T positions in the cache, D width of a head.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from launcher.tasks.causal_lm import attention
from launcher.tasks.causal_lm.model import DecoderLayer, logits_of, output_table


def continue_prompts(
    params: Any,
    prompts: Sequence[Sequence[int]],
    length: int,
    temperature: float,
    key: jax.Array,
    choices: int,
) -> np.ndarray:
    """`length` more tokens for each prompt, from among the first `choices` ids.

    If the weights are sharded, every process must call this.
    """
    longest = max(map(len, prompts))
    padded = np.array([[0] * (longest - len(each)) + [*each] for each in prompts], np.int32)
    starts = np.array([longest - len(each) for each in prompts], np.int32)
    keys = np.asarray(jax.random.key_data(jax.random.split(key, len(prompts))))
    layout = params["embedding"]["table"].sharding
    everywhere = (
        NamedSharding(layout.mesh, PartitionSpec()) if isinstance(layout, NamedSharding) else None
    )
    return np.asarray(
        _compiled(length, temperature, choices, everywhere)(params, padded, starts, keys)
    )


@functools.cache
def _compiled(length: int, temperature: float, choices: int, sharding: Any) -> Any:
    one = functools.partial(_continue, length=length, temperature=temperature, choices=choices)
    return jax.jit(jax.vmap(one, (None, 0, 0, 0)), out_shardings=sharding)


def _continue(
    params: Any,
    prompt: jax.Array,
    start: Any,
    key: Any,
    length: int,
    temperature: float,
    choices: int,
) -> jax.Array:
    """One prompt, which is padded on its left up to `start`."""

    def choose(logits: jax.Array, place: Any) -> jax.Array:
        logits = jnp.where(jnp.arange(len(logits)) < choices, logits, -jnp.inf)
        if temperature == 0:
            return logits.argmax()
        own_key = jax.random.fold_in(jax.random.wrap_key_data(key), place - start)
        return jax.random.categorical(own_key, logits / temperature)

    def one_more(carry: Any, place: jax.Array) -> Any:
        logits, cache = _advance(params, carry[0][None], place, start, carry[1])
        return (choose(logits, place + 1), cache), carry[0]

    sizes, table = params["layers"].sizes, params["embedding"]["table"]
    shape_LKTD = sizes.num_layers, sizes.kv_heads, len(prompt) + length, sizes.head_width
    logits, cache = _advance(params, prompt, 0, start, (jnp.zeros(shape_LKTD, table.dtype),) * 2)
    first = choose(logits, len(prompt)), cache
    return jax.lax.scan(one_more, first, len(prompt) + jnp.arange(length))[1]


def _advance(params: Any, tokens: jax.Array, place: Any, start: Any, cache: Any) -> Any:
    """Add tokens to the cache from this place on. Returns the last's logits, and the cache."""
    places, all_places = place + jnp.arange(len(tokens)), jnp.arange(cache[0].shape[2])
    window = params["layers"].sizes.sliding_window
    is_seen = attention.is_within_reach(places, all_places, window) & (all_places >= start)

    def run_layer(x: jax.Array, each: tuple[DecoderLayer, Any]) -> Any:
        def attend(query: jax.Array, *new: jax.Array) -> jax.Array:
            for index, array in enumerate(new):
                own[index] = jax.lax.dynamic_update_slice_in_dim(
                    own[index], array.astype(own[index].dtype), place, axis=1
                )
            return attention.masked(query, own[0], own[1], is_seen)

        layer, own = each[0], list(each[1])
        return layer(x, places - start, attend).astype(x.dtype), tuple(own)

    x, cache = jax.lax.scan(
        run_layer, params["embedding"]["table"][tokens], (params["layers"], cache)
    )
    return logits_of(params["head"]["norm"](x[-1]), output_table(params)), cache
