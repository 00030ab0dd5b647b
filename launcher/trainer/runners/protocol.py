"""What the loop asks of a runner, and the values that pass between them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from launcher.trainer.debug.tensors import Readings, Wishes

# A device: its host, and its ordinal on that host.
Core = tuple[int, int]


class Batch(NamedTuple):
    """Examples, stacked. In one host call every leaf starts with [iterations, passes, rows]."""

    fields: Any
    counts: dict[str, Any]  # by loss name; a loss that is absent counts 1 per example
    keys: Any  # two random words per example, from which its dropout masks follow
    mask: Any  # false for the rows that fill up the last evaluation batch


class StepResults(NamedTuple):
    """One entry per iteration. The arrays may still be in the making; reading one waits for it."""

    loss_sums: dict[str, Any]
    loss_counts: dict[str, Any]
    gradient_norm: Any  # None where the device does not tell
    loss_scale: Any
    schedule_lag: Any = None  # by how many steps the rate and scale that were used are older


class Runner(Protocol):
    """Owns the training state: weights, optimizer state and the dynamic loss scale."""

    def running(self, reports: Path) -> AbstractContextManager[None]:
        """All work happens inside. It may leave its device's reports in that folder."""

    def initialize(self, given: Mapping[str, np.ndarray]) -> None:
        """Start from the given weights, by their full names, and the task's own for the rest."""

    def compile(self) -> None:
        """Get the main step ready. It needs only shapes."""

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take over a state that any runner exported, in any layout."""

    def export(self) -> dict[str, np.ndarray]:
        """A copy of the state, by name, on the first process. All processes must call it."""

    def release(self) -> None:
        """Give the state's memory up."""

    def place(self, blocks: Mapping[Core, Batch]) -> Batch:
        """Send each of this process's devices its block of rows."""

    def advance(self, batch: Batch, rates: Sequence[float], scales: Sequence[float]) -> StepResults:
        """Make one weight update per rate, without waiting for them."""

    def is_busy(self) -> bool:
        """Whether the last `advance` is still at work."""

    def evaluate(self, batch: Batch) -> tuple[dict[str, np.ndarray], Any]:
        """Each row's losses and decoded prediction, as [passes, rows], with the rows by replica."""

    def probe(self, batch: Batch, wishes: Wishes, numbers: tuple[float, float] | None) -> Readings:
        """Measure tensors of the batch's first step, changing nothing. All processes call it.

        `numbers` are a training step's rate and loss scale. Without them, it is an evaluation.
        """
