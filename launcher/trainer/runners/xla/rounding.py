"""Weights that stay in float16 and are rounded at random, as in a simulation of an IPU."""

import jax
import jax.numpy as jnp

from launcher.tasks.dropout import random_bits


def round_stochastically(x: jax.Array, key: jax.Array) -> jax.Array:
    """To one of the two float16 neighbours, so that the mean is `x`. The result is float32."""
    nearest = x.astype(jnp.float16)
    near = nearest.astype(jnp.float32)
    side = jnp.where(x > near, jnp.inf, -jnp.inf).astype(jnp.float16)
    far = jnp.nextafter(nearest, side).astype(jnp.float32)
    # The value's own bits tell apart the same place in different arrays.
    places = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    bits = random_bits(key, random_bits(key, places) ^ jax.lax.bitcast_convert_type(x, jnp.uint32))
    return jnp.where((bits >> 8) * 2.0**-24 < (x - near) / (far - near), far, near)
