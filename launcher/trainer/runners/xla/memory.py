"""Moving arrays between a device and its host's memory, inside a compiled function."""

import math
from typing import Any

import jax

TPU_LANES = 128


def belongs_on_host(shape: tuple[int, ...]) -> bool:
    """Vectors and scalars stay on the device. They are small, and the TPU compiler cannot write
    less than a tile to host memory.
    """
    return len(shape) >= 2 and math.prod(shape) >= TPU_LANES


def to_device(tree: Any) -> Any:
    return jax.device_put(tree, jax.memory.Space.Device)


def to_host(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.memory.Space.Host) if belongs_on_host(x.shape) else x, tree
    )
