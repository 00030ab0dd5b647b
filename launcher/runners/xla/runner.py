"""The XLA runner: it holds one run's state on the devices, and calls the compiled steps."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from launcher.errors import RunError
from launcher.peers import Peers
from launcher.plan.run_plan import Hyperparameters
from launcher.runners.parameters import path_name
from launcher.runners.protocol import Batch, Core, StepResults
from launcher.runners.xla.devices import own_devices
from launcher.runners.xla.state import State, put
from launcher.runners.xla.traced import TracedProgram


class XlaRunner:
    def __init__(
        self, traced: TracedProgram, hyper: Hyperparameters, first_scale: float, peers: Peers
    ) -> None:
        self._traced, self._storage, self._peers = traced, traced.storage, peers
        self._layout = traced.program.layout
        self._start = np.uint32(hyper.seed), np.float32(first_scale), traced.tunings(hyper)
        self._arguments = traced.arguments(hyper)
        self._devices = own_devices(self._layout.machine, traced.mesh)
        self._state: State

    def compile(self) -> None:
        self._traced.compiled(self._traced.main_step)

    def initialize(self, given: Mapping[str, np.ndarray]) -> None:
        state = self._traced.compiled("initialize")(*self._start)
        overwritten = self._traced.steps.parameters.overwritten
        state = state._replace(
            trained=overwritten(state.trained, given), frozen=overwritten(state.frozen, given)
        )
        self.restore(
            {path_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(state)}
        )

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        def load(path: Any, plain: Any, stored: jax.ShapeDtypeStruct) -> jax.Array:
            name = path_name(path)
            if name not in arrays or arrays[name].shape != plain.shape:
                found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
                raise RunError(
                    f"the checkpoint has {found} for {name}, and the task now needs "
                    f"{plain.shape}; undo the change to the task, or start a new run"
                )
            return put(self._storage.padded(_part(path), arrays[name]), stored.sharding)

        self._state = jax.tree.map_with_path(load, self._traced.plain_shapes, self._traced.shapes)

    def export(self) -> dict[str, np.ndarray]:
        arrays = {}
        for path, array in jax.tree.leaves_with_path(self._state):
            own = [
                (s.index, np.asarray(s.data)) for s in array.addressable_shards if not s.replica_id
            ]
            gathered = self._peers.gather(own)
            if self._peers.is_leader:
                # A true copy: the next step reuses the device's buffers.
                whole = np.empty(array.shape, array.dtype)
                for index, shard in (each for shards in gathered for each in shards):
                    whole[index] = shard
                arrays[path_name(path)] = self._storage.unpadded(_part(path), whole)
        return arrays

    def release(self) -> None:
        del self._state

    def place(self, blocks: Mapping[Core, Batch]) -> Batch:
        cores = [core for core in self._devices if core in blocks]
        example, leading = self._traced.example, next(iter(blocks.values())).is_real.shape[:2]

        def join(one_row: np.ndarray, *given: np.ndarray) -> jax.Array:
            shape = (*leading, self._layout.infeed.block_rows, *one_row.shape)
            by_core = dict(zip(cores, given, strict=True))
            shards = [
                by_core[core] if core in by_core else self._zeros(device, shape, one_row.dtype)
                for core, device in self._devices.items()
            ]
            whole = (*leading, self._traced.mesh.size * shape[2], *one_row.shape)
            shards = jax.device_put(shards, list(self._devices.values()))
            return jax.make_array_from_single_device_arrays(whole, self._traced.by_blocks, shards)

        return jax.tree.map(join, example, *(blocks[core] for core in cores))

    def advance(self, batch: Batch, rates: Sequence[float], scales: Sequence[float]) -> StepResults:
        numbers = np.ones((2, self._layout.batch.device_iterations), np.float32)
        numbers[:, : len(rates)] = rates, scales
        train, count = self._traced.compiled("train"), np.int32(len(rates))
        self._state, results = train(self._state, batch, *numbers, count, self._hyper)
        return results

    def evaluate(self, batch: Batch) -> tuple[dict[str, np.ndarray], Any]:
        return jax.device_get(self._traced.compiled("evaluate")(self._state, batch))

    @functools.cached_property
    def _hyper(self) -> Any:
        return jax.tree.map(lambda x: put(np.asarray(x), self._storage.everywhere), self._arguments)

    @functools.cached_property
    def _zeros(self) -> Any:
        """A device that is fed nothing still needs a block. It gets the same one every time."""
        return functools.cache(lambda device, *form: jax.device_put(np.zeros(*form), device))


def _part(path: Any) -> str | None:
    return getattr(path[1], "key", None)
