"""What the trainer asks of a backend at run time, and the values that pass between them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from jax.sharding import Mesh

from launcher.tasks.protocol import BaseTask
from launcher.trainer.checkpoints.pieces import Pieces
from launcher.trainer.debug.tensors import Tensor, TensorRequests, TensorSummaries
from launcher.trainer.plan.machine import Machine
from launcher.trainer.plan.run_plan import Program, RunPlan
from launcher.trainer.requests import MemoryReport
from launcher.trainer.runners.parameters import Parameters, Weights
from launcher.workers.process_group import ProcessGroup

# A device: its host, and its ordinal on that host.
Core = tuple[int, int]

# A task's metrics travel with its losses, under names that begin with this.
METRIC = "(metric)"


def without_metrics(by_loss: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in by_loss.items() if not name.startswith(METRIC)}


def count_of(counts: Mapping[str, Any], name: str) -> Any:
    """How many terms a loss or a metric sums, given what the task's `counts` returned."""
    return counts.get(name.removeprefix(METRIC), 1.0)


class Batch(NamedTuple):
    """Examples, stacked. In one host call every leaf starts with [steps, micro steps, rows]."""

    fields: Any
    counts: dict[str, Any]  # by loss name; a loss that is absent counts 1 per example
    keys: Any  # two random words per example, from which its dropout masks follow
    mask: Any  # false for the rows that fill up the last evaluation batch
    step: Any = None  # the number of steps done, for a task that asks


class StepResults(NamedTuple):
    """The results of a host call, by step. Reading an array waits until it is computed."""

    loss_sums: dict[str, Any]
    loss_counts: dict[str, Any]
    gradient_norm: Any  # None where the device does not tell
    loss_scale: Any
    schedule_lag: Any = None  # by how many steps the rate and scale that were used are older

    @property
    def has_finite_loss(self) -> bool:
        """Of one step's results, on the host."""
        return math.isfinite(sum(without_metrics(self.loss_sums).values()))


class Runner(Protocol):
    """Owns the training state: weights, optimizer state and the dynamic loss scale."""

    def running(self, reports: Path) -> AbstractContextManager[None]:
        """All work happens inside. It may leave its device's reports in that folder."""

    def initialize(self, given: Mapping[str, Any]) -> None:
        """Start from the given weights, by their full names, and the task's own for the rest."""

    def compile(self) -> None:
        """Get the main step ready. It needs only shapes."""

    def restore(self, arrays: Mapping[str, Any]) -> None:
        """Take over a state from any runner and layout. Only this process's shards are read."""

    def own_pieces(self, is_result: bool = False, with_frozen: bool = True) -> dict[str, Pieces]:
        """This process's share of the state, or a copy of its share of the evaluated weights."""

    def result_in_place(self) -> Weights | None:
        """The evaluated weights as arrays on the devices. None unless those hold them all."""

    def export(self) -> dict[str, np.ndarray]:
        """A copy of the state, by name, on the first process. All processes must call it."""

    def export_result(self) -> dict[str, np.ndarray]:
        """As `export`, of only the weights that are evaluated: with EMA, their averages."""

    def release(self) -> None:
        """Give the state's memory up."""

    def place(self, blocks: Mapping[Core, Batch]) -> Batch:
        """Send each of this process's devices its block of rows."""

    def advance(self, batch: Batch, rates: Sequence[float], scales: Sequence[float]) -> StepResults:
        """Make one weight update per rate, without waiting for them."""

    def is_busy(self) -> bool:
        """Whether the last `advance` is still at work."""

    def evaluate(self, batch: Batch) -> tuple[dict[str, np.ndarray], Any]:
        """Each row's losses and decoded prediction, as [micro steps, rows by replica]."""

    def probe(
        self, batch: Batch, requests: TensorRequests, numbers: tuple[float, float] | None
    ) -> TensorSummaries:
        """Measure tensors of the batch's first step, changing nothing. All processes call it.

        `numbers` are a training step's rate and loss scale. Without them, it is an evaluation.
        """


class TracedModel(Protocol):
    """A task's steps, traced on shapes for one program. Runs that share a program share this."""

    program: Program
    parameters: Parameters
    loss_names: list[str]
    flops_per_example: float
    peak_flops: float | None
    plain_shapes: Any  # of the state, in a checkpoint's form

    @property
    def report_shapes(self) -> Any:
        """The shapes of what `Runner.evaluate` returns."""

    def tensors(self, is_training: bool) -> list[Tensor]:
        """The tensors that the debugger can read from the device."""


T = TypeVar("T", bound=TracedModel)


class Runtime(Protocol[T]):
    """The half of a backend that needs JAX. `plan.backend.Backend` is the other."""

    def require_software(self, plan: RunPlan) -> None:
        """Raise an `InputError` if this host lacks what drives the devices."""

    def mesh(self, machine: Machine) -> Mesh | None:
        """The devices, if they are JAX's own."""

    def trace(self, plan: RunPlan, task: BaseTask, example: Batch, mesh: Mesh | None) -> T:
        """Check the task's code on shapes, without compiling."""

    def runner(
        self, traced: T, plan: RunPlan, initial_scale: float, process_group: ProcessGroup
    ) -> Runner:
        """A runner with no state yet. `initial_scale` is the loss scale of the first step."""

    def measure_memory(self, traced: T, plan: RunPlan, evaluates: bool) -> MemoryReport:
        """Compile the main step, as far as this host can, and tell what a device has to hold."""
