"""Moving arrays between a device and its host's memory, inside a compiled function."""

from typing import Any

import jax


def to_device(tree: Any) -> Any:
    return jax.device_put(tree, jax.memory.Space.Device)


def to_host(tree: Any) -> Any:
    return jax.device_put(tree, jax.memory.Space.Host)
