"""The XLA runner: it holds the state on the devices, and calls the compiled steps."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from launcher.errors import RunError
from launcher.plan.run_plan import Hyperparameters, Program
from launcher.runners.parameters import path_name
from launcher.runners.protocol import Batch, StepResults
from launcher.runners.xla.devices import REPLICA, make_mesh
from launcher.runners.xla.steps import Hyper, State, Steps
from launcher.runners.xla.tuning import make_tunings
from launcher.tasks.protocol import Task

logger = logging.getLogger(__name__)


class XlaRunner:
    """Making one traces the task on shapes, which is quick and finds mistakes in its code."""

    def __init__(
        self,
        program: Program,
        hyperparameters: Hyperparameters,
        first_scale: float,
        task: Task,
        example: Batch,
    ) -> None:
        mesh, batch = make_mesh(program), program.batch
        self._iterations = batch.device_iterations
        self._everywhere = everywhere = NamedSharding(mesh, P())
        self._by_rows = NamedSharding(mesh, P(None, None, REPLICA))

        def batch_of(*axes: int, sharding: NamedSharding | None = self._by_rows) -> Batch:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((*axes, *x.shape), x.dtype, sharding=sharding),
                example,
            )

        steps = Steps(program, task, mesh, batch_of(batch.micro, sharding=None))
        self.parameter_count = steps.parameters.count
        hyper = Hyper(
            make_tunings(hyperparameters, steps.parameters),
            np.float32(hyperparameters.coefficients["clip_norm"]),
            np.bool_(hyperparameters.mean_reduction),
            np.int32(hyperparameters.growth_interval),
        )
        self._hyper = jax.device_put(hyper, everywhere)
        self._start = np.uint32(hyperparameters.seed), np.float32(first_scale), self._hyper

        # Accelerators multiply float32 in less unless told, and then layouts would disagree.
        exact = "float32" if program.precision == "float32" else None
        with jax.default_matmul_precision(exact):
            initialize = jax.jit(steps.initialize, out_shardings=everywhere).trace(*self._start)
            self._shapes = state = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere),
                initialize.out_info,
            )
            rows = batch.accumulation, batch.rows_per_pass
            rates = np.zeros(self._iterations, np.float32)
            train = jax.jit(steps.train, out_shardings=everywhere, donate_argnums=0).trace(
                state, batch_of(self._iterations, *rows), rates, rates, np.int32(0), self._hyper
            )
            evaluate = jax.jit(steps.evaluate, out_shardings=everywhere).trace(
                state, batch_of(1, *rows)
            )
        self._traced = {"initialize": initialize, "train": train, "evaluate": evaluate}
        self._compiler = ThreadPoolExecutor(2, thread_name_prefix="compile")
        self._compiling: dict[str, Future[Any]] = {}
        self._state: State

    def _compiled(self, name: str) -> Any:
        # The train step takes longest, so it compiles beside whatever is needed first.
        for each in (name, "train"):
            if each not in self._compiling:
                self._compiling[each] = self._compiler.submit(self._compile, each)
        return self._compiling[name].result()

    def _compile(self, name: str) -> Any:
        started = time.perf_counter()
        compiled = self._traced[name].lower().compile()
        logger.info("compiled the %s step in %.1f s", name, time.perf_counter() - started)
        return compiled

    def initialize(self) -> None:
        self._state = self._compiled("initialize")(*self._start)

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        def load(path: Any, shape: jax.ShapeDtypeStruct) -> jax.Array:
            name = path_name(path)
            if name not in arrays or arrays[name].shape != shape.shape:
                found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
                raise RunError(
                    f"the checkpoint has {found} for {name}, and the task now needs "
                    f"{shape.shape}; undo the change to the task, or start a new run"
                )
            return jax.device_put(arrays[name], shape.sharding, may_alias=False)

        self._state = jax.tree.map_with_path(load, self._shapes)

    def export(self) -> dict[str, np.ndarray]:
        # A true copy: the next step reuses the device's buffers.
        return {path_name(path): np.array(x) for path, x in jax.tree.leaves_with_path(self._state)}

    def place(self, batch: Batch) -> Batch:
        return jax.device_put(batch, self._by_rows)

    def advance(self, batch: Batch, rates: Sequence[float], scales: Sequence[float]) -> StepResults:
        numbers = np.ones((2, self._iterations), np.float32)
        numbers[:, : len(rates)] = rates, scales
        train, count = self._compiled("train"), np.int32(len(rates))
        self._state, results = train(self._state, batch, *numbers, count, self._hyper)
        return results

    def evaluate(self, batch: Batch) -> tuple[dict[str, np.ndarray], Any]:
        return jax.device_get(self._compiled("evaluate")(self._state, self.place(batch)))

    def blank_evaluation(self, batch: Batch) -> tuple[dict[str, np.ndarray], Any]:
        """Zeros in the form of `evaluate`'s result, with no compile."""
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._traced["evaluate"].out_info)
