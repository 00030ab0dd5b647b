"""What the loop asks of a runner, and the values that pass between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Batch(NamedTuple):
    """Examples, stacked. In one host call every leaf starts with [iterations, passes, rows]."""

    fields: Any
    counts: dict[str, Any]  # by loss name; a loss that is absent counts 1 per example
    keys: Any  # two random words per example, from which its dropout masks follow
    is_real: Any  # false for the rows that fill up the last evaluation batch


class StepResults(NamedTuple):
    """One entry per iteration. The arrays may still be in the making; reading one waits for it."""

    loss_sums: dict[str, Any]
    loss_counts: dict[str, Any]
    gradient_norm: Any
    loss_scale: Any


class Runner(Protocol):
    """Owns the training state: weights, optimizer state and the dynamic loss scale."""

    def initialize(self) -> None:
        """Start from the task's initial weights."""

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take over a state that any runner exported, in any layout."""

    def export(self) -> dict[str, np.ndarray]:
        """A copy of the state on the host, by name."""

    def place(self, batch: Batch) -> Batch:
        """Send a host batch to the devices. Prefetching threads call this."""

    def advance(self, batch: Batch, rates: Sequence[float], scales: Sequence[float]) -> StepResults:
        """Make one weight update per rate, without waiting for them."""

    def evaluate(self, batch: Batch) -> tuple[dict[str, np.ndarray], Any]:
        """A host batch's losses and decoded predictions, with leading axes [passes, rows]."""
