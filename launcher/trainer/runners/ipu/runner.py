"""The IPU runner. The state is on the host, except while a training session is ahead of it."""

import logging
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from launcher.errors import InputError, RunError
from launcher.tasks.protocol import BaseTask
from launcher.trainer.checkpoints.pieces import Pieces
from launcher.trainer.debug.tensors import TensorRequests, TensorSummaries, TensorSummary
from launcher.trainer.plan.machine import Machine
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.requests import MemoryReport
from launcher.trainer.runners.graphs import by_path
from launcher.trainer.runners.ipu.backend import ipu_of
from launcher.trainer.runners.ipu.driver import Driver, OutOfMemory, require_sdk
from launcher.trainer.runners.ipu.program import BATCH, FACTORS, LOSS_SUMS, REPORT, IpuProgram
from launcher.trainer.runners.ipu.sessions import SCORING, SINGLE_STEPS, TRAINING, Session
from launcher.trainer.runners.ipu.state import HostState
from launcher.trainer.runners.parameter_groups import make_parameter_groups
from launcher.trainer.runners.protocol import Batch, Core, StepResults, count_of
from launcher.trainer.runners.xla.state import (
    named_arrays,
    refuse_other_shapes,
    result_arrays,
    with_given_weights,
)
from launcher.workers.process_group import ProcessGroup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Column:
    """One loss's sums, in a table that a call has yet to return. Reading it waits."""

    table: Future[np.ndarray]
    index: int

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.table.result()[:, self.index], dtype)


class PopartRuntime:
    def require_software(self, plan: RunPlan) -> None:
        require_sdk(ipu_of(plan.program).python)

    def mesh(self, machine: Machine) -> None:
        return None

    def trace(self, plan: RunPlan, task: BaseTask, example: Batch, mesh: Mesh | None) -> IpuProgram:
        return IpuProgram(plan.program, plan.hyperparameters, task, example)

    def runner(
        self, traced: IpuProgram, plan: RunPlan, initial_scale: float, process_group: ProcessGroup
    ) -> "IpuRunner":
        return IpuRunner(traced, plan)

    def measure_memory(self, traced: IpuProgram, plan: RunPlan, evaluates: bool) -> MemoryReport:
        """Lowering checks the graphs and their least memory. Only an SDK can compile them."""
        if evaluates:
            traced.scoring()
        if has_sdk := ipu_of(plan.program).python is not None:
            runner = IpuRunner(traced, plan)
            with tempfile.TemporaryDirectory() as reports, runner.running(Path(reports)):
                try:
                    runner.compile()
                except RunError as error:
                    raise InputError(f"hardware: {error}") from None
        least, count = max(traced.least_bytes.values()), traced.parameters.count
        return MemoryReport(
            least, traced.chip_bytes, 0, count, is_lower_bound=True, is_compiled=has_sdk
        )


class IpuRunner:
    def __init__(self, lowered: IpuProgram, plan: RunPlan) -> None:
        self._lowered, self._plan, self._python = lowered, plan, ipu_of(plan.program).python
        self._groups = make_parameter_groups(plan.program, plan.hyperparameters, lowered.parameters)
        self._state: HostState
        self._driver: Driver | None = None
        self._opened: set[str] = set()
        self._loaded: Session | None = None
        self._is_ahead = False
        # One thread talks to the driver, so that the loop need not wait for a call.
        self._caller = ThreadPoolExecutor(1, thread_name_prefix="ipu")

    @contextmanager
    def running(self, reports: Path) -> Iterator[None]:
        self._reports = reports.absolute()
        with tempfile.TemporaryDirectory(prefix="launcher-ipu-") as folder:
            self._folder = Path(folder)
            try:
                yield
            finally:
                self._close()

    def initialize(self, given: Mapping[str, np.ndarray]) -> None:
        seed = np.uint32(self._plan.hyperparameters.seed)
        state = self._lowered.initial_state(seed, np.float32(1), self._groups)
        self.restore(named_arrays(with_given_weights(state, self._lowered.parameters, given)))

    def compile(self) -> None:
        self.initialize({})  # PopART takes no graph without weights
        self._open(self._session(TRAINING if self._lowered.training else SCORING), "compile")

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._close()  # frozen weights are compiled in
        arrays = self._lowered.parameters.renamed(arrays)
        names = refuse_other_shapes(arrays, self._lowered.plain_shapes)
        rule = self._plan.program.update_rule
        self._state = HostState({name: arrays[name] for name in names}, rule, self._groups)

    def export(self) -> dict[str, np.ndarray]:
        self._catch_up()
        return {name: array.copy() for name, array in self._state.arrays.items()}

    def export_result(self) -> dict[str, np.ndarray]:
        return result_arrays(self.export())

    def own_pieces(self, is_result: bool = False, with_frozen: bool = True) -> dict[str, Pieces]:
        arrays = self.export_result() if is_result else self.export()
        wanted = (name for name in arrays if with_frozen or not name.startswith("frozen."))
        return {name: Pieces.of_whole(arrays[name]) for name in wanted}

    def result_in_place(self) -> None:
        return None

    def release(self) -> None:
        self._close()
        del self._state

    def place(self, blocks: Mapping[Core, Batch]) -> Batch:
        """Join the blocks to [steps, micro batches, replicas, rows], without their padding."""
        layout = self._plan.layout

        def rows_of(cores: Sequence[Core]) -> Batch:
            return jax.tree.map(
                lambda *leaves: np.concatenate(leaves, axis=2)[:, :, : layout.batch.micro],
                *(blocks[core] for core in cores if core in blocks),
            )

        by_replica = map(rows_of, layout.machine.assignment)
        return jax.tree.map(lambda *leaves: np.stack(leaves, axis=2), *by_replica)

    def advance(self, batch: Batch, rates: Sequence[float], scales: Sequence[float]) -> StepResults:
        names, steps = self._lowered.loss_names, len(rates)
        is_whole = steps == self._plan.layout.batch.device_iterations
        session = self._load(TRAINING if is_whole else SINGLE_STEPS)
        counts = np.stack(
            [(batch.mask * count_of(batch.counts, name)).sum(axis=(1, 2, 3)) for name in names], 1
        )
        is_mean = self._plan.hyperparameters.mean_reduction & (counts > 0)
        factors = (1 / np.where(is_mean, counts, 1)).astype(np.float32)[:, None, None]
        inputs = by_path(batch, BATCH)
        inputs[FACTORS] = np.broadcast_to(factors, (*batch.mask.shape[:3], len(names)))

        calls = []
        for first in range(0, steps, session.steps_per_call):
            own = slice(first, first + session.steps_per_call)
            optimizer = self._optimizer(session, rates[first], scales[first])
            # From the step's own keys, so that a resumed run draws the same masks.
            seed = int(batch.keys[first].flat[0])
            fed = {name: inputs[name][own] for name in session.lowered.graph.inputs}
            calls.append((fed, {"name": session.name, "optimizer": optimizer, "seed": seed}))
            self._state.count_updates(session.steps_per_call)

        def run() -> np.ndarray:
            assert self._driver is not None
            anchors = [self._driver.ask("train", fed, **fields)[LOSS_SUMS] for fed, fields in calls]
            return np.reshape(anchors, (steps, -1, len(names))).sum(axis=1)

        self._is_ahead, table = True, self._caller.submit(run)
        return StepResults(
            loss_sums={name: Column(table, index) for index, name in enumerate(names)},
            loss_counts=dict(zip(names, counts.T, strict=True)),
            gradient_norm=None,
            loss_scale=np.array(scales),
            schedule_lag=np.arange(steps) % session.steps_per_call,
        )

    def is_busy(self) -> bool:
        return False  # the driver answers a call only when it is over

    def evaluate(self, batch: Batch) -> tuple[dict[str, np.ndarray], Any]:
        session, inputs = self._load(SCORING), by_path(batch, BATCH)
        fed = {name: inputs[name][0, :, None] for name in session.lowered.graph.inputs}
        anchors, shapes = self._ask("run", fed, name=SCORING), self._lowered.report_shapes
        # PopART leaves out the axes of length 1.
        leaves = [anchors[name].reshape(x.shape) for name, x in by_path(shapes, REPORT).items()]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    def probe(
        self, batch: Batch, requests: TensorRequests, numbers: tuple[float, float] | None
    ) -> TensorSummaries:
        self._catch_up()
        summaries = {}
        for name, request in requests.items():
            place = self._lowered.state_tensors[name]
            array = self._state.arrays[place.key]
            own = array if place.layer is None else array[place.layer]
            summaries[name] = TensorSummary.of(np.array(own), request)
        return summaries

    def _session(self, name: str) -> Session:
        lowered = self._lowered.scoring() if name == SCORING else self._lowered.training
        assert lowered is not None
        return Session(name, self._plan, lowered)

    def _load(self, name: str) -> Session:
        """Put a session on the device, which holds one at a time and then forgets the state."""
        if self._loaded and self._loaded.name == name:
            return self._loaded
        self._catch_up()
        session, state = self._session(name), self._state
        if name not in self._opened:
            self._open(session, "open")
            self._opened.add(name)
        if name != SCORING:
            tensors = state.trained(session.lowered) | state.step_counters(session.lowered)
        else:
            tensors = {} if self._plan.is_inference else state.weights(session.lowered)
        self._ask("load", tensors, name=name)
        self._loaded = session
        return session

    def _open(self, session: Session, request: str) -> None:
        if self._driver is None:
            self._driver = Driver(self._python, self._folder, self._reports / "driver.txt")
        settings = session.write(self._state.weights(session.lowered), self._folder)
        settings["reports"] = str(self._reports / session.name)
        settings["optimizer"] = None if session.name == SCORING else self._optimizer(session, 0, 1)
        logger.info("PopART is compiling the %s graph", session.name)
        started = time.perf_counter()
        try:
            self._ask(request, name=session.name, settings=settings)
        except OutOfMemory as error:
            raise RunError(
                f"{error}\nThe {session.name} graph does not fit; lower batch.micro or "
                "hardware.memory_proportion, or give each IPU fewer layers"
            ) from None
        logger.info("compiled the %s graph in %.1f s", session.name, time.perf_counter() - started)

    def _optimizer(self, session: Session, rate: float, scale: float) -> dict[str, Any]:
        rule, ipu = self._plan.program.update_rule, ipu_of(self._plan.program)
        assert rule is not None
        # Which weights have values of their own must not change with the rate, not even at 0.
        usual, *_ = (at_one := self._state.optimizer_values(session.lowered, 1)).values()
        return {
            "kind": rule.kind,
            "is_corrected": rule.bias_correction != "none",
            "weights": self._state.optimizer_values(session.lowered, rate),
            "specific": [name for name, values in at_one.items() if values != usual],
            "loss_scale": scale,
            "clip_norm": self._plan.hyperparameters.clip_norm,
            "half_state": ipu.half_optimizer_state,
        }

    def _catch_up(self) -> None:
        if self._is_ahead and self._loaded and self._plan.config.task.data != "synthetic":
            views = self._state.trained(self._loaded.lowered)
            for name, array in self._ask("read", name=self._loaded.name, tensors=[*views]).items():
                views[name][...] = array.reshape(views[name].shape)
        self._is_ahead = False

    def _ask(self, *request: Any, **fields: Any) -> dict[str, np.ndarray]:
        assert self._driver is not None
        return self._caller.submit(self._driver.ask, *request, **fields).result()

    def _close(self) -> None:
        driver, self._driver, self._opened = self._driver, None, set()
        if driver:
            self._caller.submit(driver.close).result()
        self._loaded, self._is_ahead = None, False
