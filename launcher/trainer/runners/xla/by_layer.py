"""Work on the state as a mode stores it, for which a device needs one layer at a time."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.trainer.runners.xla.memory import to_device
from launcher.trainer.runners.xla.modes.mode import CORE, Mode


class ByLayer:
    def __init__(self, mode: Mode, mesh: Mesh) -> None:
        self._mode, self._mesh = mode, mesh
        self._is_streamed = mode.layout.offload_optimizer

    def fetched(self, tree: Any) -> Any:
        return to_device(tree) if self._is_streamed else tree

    def by_layer(self, part: str, function: Callable[..., Any], shared: Any, *stacked: Any) -> Any:
        """`function(shared, *stacked)`, for each layer if the part is the stack."""
        if part != LAYERS:
            return function(shared, *stacked)
        if not self._is_streamed:
            return jax.vmap(lambda each: function(shared, *each))(stacked)

        # One after another, so that the device holds only one layer's state at a time.
        def in_turn(shared: Any, stacked: Any) -> Any:
            return jax.lax.map(lambda each: function(shared, *each), stacked)

        if self._mode.has_stack_across_cores:
            in_turn = jax.shard_map(
                in_turn,
                mesh=self._mesh,
                in_specs=(P(), P(CORE)),
                out_specs=P(CORE),
                check_vma=False,
            )
        return in_turn(shared, stacked)
