"""A damaged entry in the cache of compiled programs is replaced."""

import random
import warnings

import jax
import numpy as np
import pytest
from jax._src import compilation_cache

from launcher.trainer.runners.xla.compile_cache import use_compile_cache

# Random numbers are stored as they are, so only a checksum can tell that one has changed.
CONSTANTS = np.random.default_rng(0).integers(2**31, size=2**15, dtype=np.int32) * 2


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :]


@pytest.fixture
def cache(tmp_path):
    before = jax.config.values["jax_compilation_cache_dir"]
    compilation_cache.reset_cache()
    use_compile_cache(tmp_path)
    yield tmp_path
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", before)


def is_found_in_the_cache():
    """Compiles a new function, which is the same program every time, and checks its result."""

    def note(event, **details):
        events.append(event)

    events = []
    jax.monitoring.register_event_listener(note)
    try:
        with warnings.catch_warnings(action="error"):
            result = jax.jit(lambda mask: mask ^ CONSTANTS)(np.int32(1))
    finally:
        jax.monitoring.unregister_event_listener(note)
    np.testing.assert_array_equal(result, CONSTANTS + 1)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:100],
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: bytes(len(data)),
        lambda data: random.Random(0).randbytes(len(data)),
        lambda data: compilation_cache.compress_executable(b"no program"),
        flip_a_bit,
    ],
)
def test_a_damaged_entry_is_compiled_again_once(damage, cache):
    assert not is_found_in_the_cache()
    (entry,) = cache.glob("*-cache")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_found_in_the_cache(), is_found_in_the_cache()] == [False, True]
