"""Dropout whose masks do not depend on the device that draws them."""

import jax
import jax.numpy as jnp
import numpy as np

GOLDEN = np.uint32(0x9E3779B9)  # steps of this size spread evenly over the 32-bit words


def _scramble(word: jax.Array) -> jax.Array:
    """A bijection of 32-bit words in which each input bit flips half the output bits.

    The constants are those of MurmurHash3's finaliser.
    """
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def random_bits(key: jax.Array, counter: jax.Array) -> jax.Array:
    # Counter-based like threefry, at a fraction of its cost, and XLA fuses it into its user.
    return _scramble(_scramble(counter ^ key[0]) + key[1])


class Dropout:
    """Call it as `dropout(x, rate)`. In evaluation it returns `x` unchanged.

    Each call draws a new mask, which follows from the seed, the step, the example's place in the
    global batch, the layer, and the calls before it.
    """

    def __init__(self, key: jax.Array, enabled: bool) -> None:
        self._key = key
        self._calls = 0
        self.enabled = enabled

    def __call__(self, x: jax.Array, rate: float) -> jax.Array:
        if not 0 <= rate < 1:
            raise ValueError(f"a dropout rate must be at least 0 and below 1, not {rate}")
        if not self.enabled or rate == 0:
            return x
        return self._drop(x, rate)

    def _drop(self, x: jax.Array, rate: float) -> jax.Array:
        # Each row gets a word, and each element one from that. So an element costs one scramble,
        # and its mask stays the same when padding is cut off.
        word, salt = self._next_key()
        for size in x.shape:
            word = _scramble((word[..., None] ^ salt) + GOLDEN * jnp.arange(size, dtype=jnp.uint32))
        return jnp.where(word >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)

    def fork(self, index: int | jax.Array) -> "Dropout":
        """An independent stream, as each turn of a `lax.scan` needs."""
        return Dropout(self._derive(2 * jnp.asarray(index, jnp.uint32) + 1), self.enabled)

    def key(self) -> jax.Array:
        """A new JAX key for other noise, as independent of the layout as the masks are."""
        return jax.random.wrap_key_data(self._next_key(), impl="threefry2x32")

    def _next_key(self) -> jax.Array:
        self._calls += 1
        return self._derive(jnp.uint32(2 * self._calls))

    def _derive(self, number: jax.Array) -> jax.Array:
        return random_bits(self._key, 2 * number + jnp.arange(2, dtype=jnp.uint32))
