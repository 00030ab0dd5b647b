"""When a run evaluates and saves, counted in steps done."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from launcher.config.sections import EvalSettings
from launcher.trainer.config.sections import CheckpointSettings
from launcher.trainer.plan.schedules import Length


@dataclass(frozen=True)
class Cadence:
    """Due at every multiple of any period, and at the end of the run."""

    periods: tuple[int, ...]
    last: int

    @classmethod
    def of(cls, settings: EvalSettings | CheckpointSettings, length: Length) -> "Cadence":
        periods = settings.every_steps, (settings.every_epochs or 0) * length.steps_per_epoch
        return cls(tuple(period for period in periods if period), length.steps)

    def next_after(self, done: int) -> int:
        return min([self.last, *((done // period + 1) * period for period in self.periods)])

    def is_due(self, done: int) -> bool:
        return self.next_after(done - 1) == done


class Breaks(Protocol):
    def next_after(self, done: int) -> int:
        """The next step that has to begin a call."""


def host_calls(start: int, stop: int, iterations: int, *breaks: Breaks) -> Iterator[range]:
    """The steps of each host call. A call ends early where something is due."""
    while start < stop:
        end = min(stop, start + iterations, *(each.next_after(start) for each in breaks))
        yield range(start, end)
        start = end
