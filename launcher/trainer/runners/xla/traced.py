"""A program, traced on shapes and compiled on demand. It puts nothing on any device."""

import functools
import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from launcher.tasks.protocol import BaseTask
from launcher.trainer.debug.probes import Probes
from launcher.trainer.debug.tensors import Tensor
from launcher.trainer.plan.run_plan import Hyperparameters, Program
from launcher.trainer.runners.parameter_groups import ParameterGroups, make_parameter_groups
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.xla.cpu_products import use_fast_products
from launcher.trainer.runners.xla.devices import peak_flops
from launcher.trainer.runners.xla.gpus import compiler_options, naming_the_determinism_key
from launcher.trainer.runners.xla.own_optimizer import import_optimizer, refuse_unlike_layers
from launcher.trainer.runners.xla.state import State, map_parts
from launcher.trainer.runners.xla.steps import (
    BLOCKS,
    HyperArguments,
    Steps,
    StepState,
    initial_state,
)
from launcher.trainer.runners.xla.storage import Storage
from launcher.trainer.runners.xla.update import init_optimizer
from launcher.workers.allocator import return_freed_memory

logger = logging.getLogger(__name__)

# For a small model on a CPU, LLVM's higher levels cost seconds and win nothing back.
MAX_SMALL_MODEL_PARAMETERS = 10_000_000
SMALL_MODEL_OPTIMIZATION_LEVELS = {"initialize": 0, "train": 1, "evaluate": 1}


class TracedProgram:
    """A program's steps, traced, which is quick and finds the mistakes in a task's code.

    Runs that differ only in their hyperparameters share one of these, and so one compile.
    """

    def __init__(
        self, program: Program, hyper: Hyperparameters, task: BaseTask, example: Batch, mesh: Mesh
    ) -> None:
        self.program, self.mesh, self.example = program, mesh, example
        use_fast_products()
        self.main_step = "train" if program.update_rule else "evaluate"
        self.by_blocks = NamedSharding(mesh, P(None, *BLOCKS))
        if program.update_rule:
            import_optimizer(program.update_rule)
        self.steps = Steps(program, task, mesh, example)
        self.parameters = self.steps.parameters
        if program.update_rule:
            refuse_unlike_layers(program.update_rule, self.parameters)
        self.flops_per_example = self.steps.flops_per_example
        self.loss_names = self.steps.loss_names
        self.peak_flops = peak_flops(program.layout.machine, mesh)
        self.storage = Storage(self.steps.mode, mesh)
        with self.at_precision():
            self.traced = self._trace(hyper)
        self._compiler = ThreadPoolExecutor(2, thread_name_prefix="compile")
        self._compiling: dict[str, Future[Any]] = {}

    @property
    def state_bytes(self) -> int:
        """Of the weights and the optimizer's state, in one device's own memory."""
        return sum(
            math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
            for x in jax.tree.leaves(self.shapes)
            if x.sharding.memory_kind != "pinned_host"
        )

    @property
    def report_shapes(self) -> Any:
        return self.traced["evaluate"].out_info

    @functools.cached_property
    def probes(self) -> Probes:
        return Probes(self.program, self.steps, self.mesh, self.plain_shapes, self.example)

    def tensors(self, is_training: bool) -> list[Tensor]:
        return self.probes.tensors(is_training)

    def at_precision(self) -> AbstractContextManager[None]:
        """A context for true float32 products. With an accelerator's default, layouts disagree."""
        is_wide = self.program.precision == "float32"
        return jax.default_matmul_precision("float32" if is_wide else None)

    def parameter_groups(self, hyper: Hyperparameters) -> ParameterGroups:
        return make_parameter_groups(self.program, hyper, self.parameters)

    def arguments(self, hyper: Hyperparameters) -> HyperArguments:
        return HyperArguments(
            map_parts(self.storage.padded, self.parameter_groups(hyper)),
            np.float32(hyper.clip_norm or math.inf),
            np.bool_(hyper.mean_reduction),
            np.int32(hyper.growth_interval),
        )

    def compiled(self, name: str) -> Any:
        # The main step takes longest, so it compiles beside whatever is needed first.
        for each in (name, self.main_step):
            if each not in self._compiling:
                self._compiling[each] = self._compiler.submit(self._compile, each)
        return self._compiling[name].result()

    def peak_bytes(self, analysis: Any) -> int:
        """Peak bytes per device. A TPU's count has host memory in it, a CPU's no temporaries."""
        on_host = analysis.host_argument_size_in_bytes + analysis.host_temp_size_in_bytes
        is_sound = not on_host and self.program.layout.machine.platform != "cpu"
        if is_sound and analysis.peak_memory_in_bytes:  # a program from the cache may have none
            return analysis.peak_memory_in_bytes
        return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes

    def _compile(self, name: str) -> Any:
        started = time.perf_counter()
        machine = self.program.layout.machine
        is_on_cpu = machine.platform == "cpu" or (name == "initialize" and not self.is_sharded)
        options = {} if is_on_cpu else compiler_options(machine)
        is_small = self.parameters.count < MAX_SMALL_MODEL_PARAMETERS
        if is_on_cpu and is_small and not jax.config.read("jax_disable_most_optimizations"):
            options["xla_backend_optimization_level"] = SMALL_MODEL_OPTIMIZATION_LEVELS[name]
        with naming_the_determinism_key(machine):
            compiled = self.traced[name].lower().compile(options or None)
        return_freed_memory()
        logger.info("compiled the %s step in %.1f s", name, time.perf_counter() - started)
        return compiled

    def with_new_optimizer(self, state: State, groups: ParameterGroups) -> State:
        """For other first weights. A user's optimizer may keep a copy of them in its state."""
        if (rule := self.program.update_rule) is None or rule.target is None:
            return state
        init = functools.partial(init_optimizer, rule, self.parameters)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, state.optimizer)
        return state._replace(
            optimizer=jax.jit(init, out_shardings=shardings)(state.trained, groups)
        )

    def _trace_initialize(self, hyper: Hyperparameters) -> Any:
        """A sharded state is made shard by shard, on its devices. JAX's random numbers allow that.

        Any other starts on the host's CPU, so that a streamed model never has to fit one device.
        """
        plain = jax.jit(functools.partial(initial_state, self.program, self.parameters))
        start = np.uint32(0), np.float32(1), self.parameter_groups(hyper)
        self.plain_shapes = plain.eval_shape(*start)
        self.shapes = self.storage.shapes(self.plain_shapes)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.shapes)
        self.is_sharded = not all(x.is_fully_replicated for x in jax.tree.leaves(shardings))
        if not self.is_sharded:
            on_cpu = make_single_device_sharding(jax.local_devices(backend="cpu")[0])
            return jax.jit(plain, in_shardings=on_cpu, out_shardings=on_cpu).trace(*start)
        return jax.jit(
            lambda *start: self.storage.padded_in_a_trace(plain(*start)), out_shardings=shardings
        ).trace(*jax.tree.map(self.storage.shape_everywhere, start))

    def _trace(self, hyper: Hyperparameters) -> dict[str, Any]:
        layout, storage = self.program.layout, self.storage
        initialize, state = self._trace_initialize(hyper), self.shapes

        iterations, micro_steps = layout.batch.device_iterations, layout.batch.accumulation
        rows = self.mesh.size * layout.infeed.block_rows
        evaluate = jax.jit(self.steps.evaluate, out_shardings=storage.everywhere).trace(
            state, self._batch_shapes(1, micro_steps, rows, sharding=self.by_blocks)
        )
        if self.main_step == "evaluate":
            return {"initialize": initialize, "evaluate": evaluate}

        rates = np.zeros(iterations, np.float32)
        numbers = (rates, rates, np.int32(0), self.arguments(hyper))
        live = StepState(state, storage.shape_everywhere(np.False_))
        outputs = jax.tree.map(lambda leaf: leaf.sharding, live), storage.everywhere
        train = jax.jit(self.steps.train, out_shardings=outputs, donate_argnums=0).trace(
            live,
            self._batch_shapes(iterations, micro_steps, rows, sharding=self.by_blocks),
            *jax.tree.map(storage.shape_everywhere, numbers),
        )
        return {"initialize": initialize, "train": train, "evaluate": evaluate}

    def _batch_shapes(self, *axes: int, sharding: NamedSharding) -> Batch:
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((*axes, *leaf.shape), leaf.dtype, sharding=sharding),
            self.example,
        )
