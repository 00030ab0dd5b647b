"""How a mode lays the training state out on the devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.trainer.runners.xla.modes.mode import PADDING, Mode, belongs_on_host
from launcher.trainer.runners.xla.state import State, map_parts


class Storage:
    """Between the plain state, which checkpoints hold, and the one on the devices."""

    def __init__(self, mode: Mode, mesh: Mesh) -> None:
        self._mode, self._mesh = mode, mesh
        self.everywhere = NamedSharding(mesh, P())

    def shapes(self, plain: State) -> State:
        mode = self._mode
        return State(
            self._shapes_by_part(plain.trained, mode.has_weights_on_host),
            self._shapes_by_part(plain.frozen, mode.has_weights_on_host),
            self._shapes_by_part(plain.optimizer, mode.layout.offload_optimizer),
            jax.tree.map(self.shape_everywhere, plain.loss_scale),
        )

    def _shapes_by_part(self, plain: dict[str, Any], is_on_host: bool) -> dict[str, Any]:
        def stored(part: str, leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (len(self._mode.slots), *leaf.shape[1:]) if part == LAYERS else leaf.shape
            one_layer = shape[1:] if part == LAYERS else shape
            memory = "pinned_host" if is_on_host and belongs_on_host(one_layer) else None
            sharding = NamedSharding(self._mesh, self._mode.spec(part, shape), memory_kind=memory)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return map_parts(stored, plain)

    def shape_everywhere(self, leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.everywhere)

    def padded(self, part: str | None, array: np.ndarray) -> np.ndarray:
        """Padding repeats a real layer, so that what is computed from it stays finite."""
        return array[self._mode.slots] if self._is_padded(part) else array

    def unpadded(self, part: str | None, array: np.ndarray) -> np.ndarray:
        return array[self._mode.slots != PADDING] if self._is_padded(part) else array

    def _is_padded(self, part: str | None) -> bool:
        return part == LAYERS and PADDING in self._mode.slots


def put(array: np.ndarray, sharding: Any) -> jax.Array:
    """Every process has the whole array, and sends its own devices their shards."""
    # Each gets a copy: a CPU device would otherwise share the buffer, and later give it away.
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))
