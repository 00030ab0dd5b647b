"""The XLA runner: it holds one run's state on the devices, and calls the compiled steps."""

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from launcher.config.task import LAYERS
from launcher.errors import InputError
from launcher.tasks.protocol import BaseTask
from launcher.trainer.checkpoints.pieces import Pieces
from launcher.trainer.debug.tensors import TensorRequests, TensorSummaries
from launcher.trainer.plan.machine import Machine
from launcher.trainer.plan.run_plan import Hyperparameters, RunPlan
from launcher.trainer.requests import MemoryReport
from launcher.trainer.runners.parameters import Weights
from launcher.trainer.runners.protocol import Batch, Core, StepResults
from launcher.trainer.runners.skeleton import path_name
from launcher.trainer.runners.xla.devices import (
    connect_devices,
    find_mesh,
    memory_limit,
    own_devices,
)
from launcher.trainer.runners.xla.state import (
    DynamicScale,
    State,
    named_arrays,
    refuse_other_shapes,
    with_given_weights,
)
from launcher.trainer.runners.xla.steps import StepState
from launcher.trainer.runners.xla.storage import put
from launcher.trainer.runners.xla.traced import TracedProgram
from launcher.wording import first_line
from launcher.workers.allocator import return_freed_memory
from launcher.workers.process_group import ProcessGroup

UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# A CPU's state is in the host's memory already. Past this size, a save makes no second copy.
MAX_COPIED_CPU_BYTES = 2**28


class XlaRuntime:
    def require_software(self, plan: RunPlan) -> None:
        """JAX looks for its plugins when it is configured."""

    def mesh(self, machine: Machine) -> Mesh:
        return find_mesh(machine)

    def trace(
        self, plan: RunPlan, task: BaseTask, example: Batch, mesh: Mesh | None
    ) -> TracedProgram:
        assert mesh is not None
        return TracedProgram(plan.program, plan.hyperparameters, task, example, mesh)

    def runner(
        self,
        traced: TracedProgram,
        plan: RunPlan,
        initial_scale: float,
        process_group: ProcessGroup,
    ) -> "XlaRunner":
        return XlaRunner(traced, plan.hyperparameters, initial_scale, process_group)

    def measure_memory(self, traced: TracedProgram, plan: RunPlan, evaluates: bool) -> MemoryReport:
        limit, parameters = memory_limit(plan.layout.machine, traced.mesh), traced.parameters.count
        try:
            analysis = traced.compiled(traced.main_step).memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                words = first_line(error)[:300]
                raise InputError(
                    f"hardware: the compiler cannot build this plan: {words}"
                ) from None
            return MemoryReport(max(_bytes_named_in(str(error)), limit + 1), limit, 0, parameters)
        on_host = analysis.host_argument_size_in_bytes + analysis.host_temp_size_in_bytes
        peak = traced.peak_bytes(analysis)
        return MemoryReport(peak, limit, on_host, parameters, state_bytes=traced.state_bytes)


class XlaRunner:
    def __init__(
        self,
        traced: TracedProgram,
        hyper: Hyperparameters,
        initial_scale: float,
        process_group: ProcessGroup,
    ) -> None:
        self._traced, self._storage, self._process_group = traced, traced.storage, process_group
        self._layout = traced.program.layout
        self._start = (
            np.uint32(hyper.seed),
            np.float32(initial_scale),
            traced.parameter_groups(hyper),
        )
        self._arguments = traced.arguments(hyper)
        self._devices = own_devices(self._layout.machine, traced.mesh)
        self._state: State
        self._has_diverged: Any

    def running(self, reports: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def compile(self) -> None:
        self._traced.compiled(self._traced.main_step)

    def initialize(self, given: Mapping[str, Any]) -> None:
        traced, (*_, groups) = self._traced, self._start
        initialize = traced.compiled("initialize")
        if not traced.is_sharded:
            state = with_given_weights(initialize(*self._start), traced.parameters, given)
            self.restore(named_arrays(traced.with_new_optimizer(state, groups) if given else state))
            return
        connect_devices(traced.mesh, self._process_group)
        state = initialize(*jax.tree.map(self._everywhere, self._start))
        if given:
            state = self._storage.with_given_weights(state, given)
            state = traced.with_new_optimizer(state, self._hyper.parameter_groups)
        self._state, self._has_diverged = jax.block_until_ready(state), self._everywhere(False)
        return_freed_memory()

    def restore(self, arrays: Mapping[str, Any]) -> None:
        def load(path: Any, stored: jax.ShapeDtypeStruct) -> jax.Array:
            return self._storage.load(_part(path), arrays[path_name(path)], stored)

        connect_devices(self._traced.mesh, self._process_group)
        # A checkpoint from another backend may have no dynamic loss scale.
        fresh = DynamicScale(self._start[1], np.int32(0))
        arrays = {**named_arrays({"loss_scale": fresh}), **self._traced.parameters.renamed(arrays)}
        refuse_other_shapes(arrays, self._traced.plain_shapes)
        self._state = jax.tree.map_with_path(load, self._traced.shapes)
        self._has_diverged = self._everywhere(False)
        return_freed_memory()

    def own_pieces(self, is_result: bool = False, with_frozen: bool = True) -> dict[str, Pieces]:
        state = self._state.result() if is_result else self._state
        leaves = jax.tree.leaves_with_path(state if with_frozen else state._replace(frozen={}))
        shards = [
            shard for _, x in leaves for shard in x.addressable_shards if not shard.replica_id
        ]
        on_cpus = sum(shard.data.nbytes for shard in shards if shard.device.platform == "cpu")
        is_in_place = not is_result and on_cpus > MAX_COPIED_CPU_BYTES
        return {
            path_name(path): self._storage.own_pieces(_part(path), array, is_in_place)
            for path, array in leaves
        }

    def result_in_place(self) -> Weights | None:
        traced, storage = self._traced, self._storage

        def plain(state: State) -> Weights:
            weights = traced.steps.evaluated_weights(state)
            if not traced.steps.mode.has_stack_across_cores:
                return weights
            stacks = weights[LAYERS].items()
            layers = {n: storage.unpadded(LAYERS, storage.within_layers(x)) for n, x in stacks}
            return weights | {LAYERS: jax.tree.map(storage.within_layers, layers)}

        if traced.steps.mode.has_weights_on_host:
            return None
        is_as_stored = not (
            traced.steps.mode.has_stack_across_cores or self._layout.offload_optimizer
        )
        return plain(self._state) if is_as_stored else jax.jit(plain)(self._state)

    def export(self) -> dict[str, np.ndarray]:
        return self._on_the_leader(self._state)

    def export_result(self) -> dict[str, np.ndarray]:
        return self._on_the_leader(self._state.result())

    def _on_the_leader(self, state: State) -> dict[str, np.ndarray]:
        leaves = jax.tree.leaves_with_path(state)
        arrays = {path_name(path): self._gather(_part(path), array) for path, array in leaves}
        return {name: array for name, array in arrays.items() if array is not None}

    def release(self) -> None:
        del self._state

    def place(self, blocks: Mapping[Core, Batch]) -> Batch:
        traced, first = self._traced, next(iter(blocks.values()))
        if traced.mesh.size == 1 and self._layout.machine.platform == "cpu":
            return first  # the step reads it where it is, for a tenth of the cost of a transfer
        leading, rows = first.mask.shape[:2], self._layout.infeed.block_rows

        def block_for(core: Core, device: Any) -> Batch:
            if core in blocks:
                return blocks[core]
            return jax.tree.map(
                lambda x: self._zeros(device, (*leading, rows, *x.shape), x.dtype), traced.example
            )

        def join(*shards: jax.Array) -> jax.Array:
            whole = (*leading, traced.mesh.size * rows, *shards[0].shape[3:])
            return jax.make_array_from_single_device_arrays(whole, traced.by_blocks, shards)

        own = [block_for(core, device) for core, device in self._devices.items()]
        return jax.tree.map(join, *jax.device_put(own, list(self._devices.values())))

    def advance(self, batch: Batch, rates: Sequence[float], scales: Sequence[float]) -> StepResults:
        numbers = np.ones((2, self._layout.batch.device_iterations), np.float32)
        numbers[:, : len(rates)] = rates, scales
        train, count = self._traced.compiled("train"), np.int32(len(rates))
        live = StepState(self._state, self._has_diverged)
        (self._state, self._has_diverged), results = train(
            live, batch, *numbers, count, self._hyper
        )
        return results

    def is_busy(self) -> bool:
        return not self._has_diverged.is_ready()

    def evaluate(self, batch: Batch) -> tuple[dict[str, np.ndarray], Any]:
        return jax.device_get(self._traced.compiled("evaluate")(self._state, batch))

    def probe(
        self, batch: Batch, requests: TensorRequests, numbers: tuple[float, float] | None
    ) -> TensorSummaries:
        step = numbers and (*map(np.float32, numbers), self._hyper)
        with self._traced.at_precision():
            return self._traced.probes.measure(self._state, batch, requests, step, self._gather)

    def _gather(self, part: str | None, array: jax.Array) -> np.ndarray | None:
        own = [(s.index, np.asarray(s.data)) for s in array.addressable_shards if not s.replica_id]
        gathered = self._process_group.gather(own)
        if not self._process_group.is_leader:
            return None
        whole = np.empty(array.shape, array.dtype)  # a true copy: the next step reuses the buffers
        for index, shard in (each for shards in gathered for each in shards):
            whole[index] = shard
        return self._storage.unpadded(part, whole)

    @functools.cached_property
    def _hyper(self) -> Any:
        return jax.tree.map(self._everywhere, self._arguments)

    def _everywhere(self, value: Any) -> jax.Array:
        return put(np.asarray(value), self._storage.everywhere)

    @functools.cached_property
    def _zeros(self) -> Any:
        """A device that is fed nothing still needs a block. It gets the same one every time."""
        return functools.cache(lambda device, *form: jax.device_put(np.zeros(*form), device))


def _part(path: Any) -> str | None:
    return getattr(path[1], "key", None)


def _bytes_named_in(message: str) -> int:
    """The largest size in the first lines of the compiler's refusal, which is what it wanted."""
    sizes = re.findall(r"(\d+(?:\.\d+)?)([BKMGT])i?B?\b", message[:400])
    sizes += [(number, "B") for number in re.findall(r"size=(\d+)", message[:400])]
    return max((int(float(number) * UNITS[unit]) for number, unit in sizes), default=0)
