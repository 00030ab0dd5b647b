"""What a script has reported in all its attempts, with one value for each step and metric.

Only the script knows whether it has gone back to a checkpoint. One report of an earlier step does
not show that: it may be a parameter count at step 0, or a late evaluation. So such a report only
replaces its own values. When the same metric's next report is also of a recorded step, the script
is redoing those steps, and what was recorded after them is dropped.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from launcher.experiment.metrics import Line


class Point(NamedTuple):
    step: int
    value: float


class StepBack(NamedTuple):
    step: int
    is_enough: bool  # to drop the later steps, if the attempt ends with no further report


class MetricHistory:
    """A script's metrics by step. They are held in memory only once a step has been repeated."""

    def __init__(self, read: Callable[[], Iterable[Line]]) -> None:
        """`read` gives the earlier attempts' lines, and then all that `add` has returned."""
        self._read = read
        self._lines: list[Line] | None = None
        self._by_step: defaultdict[int, list[Line]] = defaultdict(list)
        self._ends: dict[str, Point] = {}
        self._earlier_lines = 0
        self.is_changed = False  # whether `lines()` differs from what `read` gives
        for line in read():
            self._earlier_lines += 1
            self.is_changed |= not self._note_ends(line)
        self._earlier_metrics = set(self._ends)
        self._continued: set[str] = set()  # the metrics whose curves end in this attempt
        self._repeated: set[tuple[int, str]] = set()
        self._steps_back: dict[str, StepBack] = {}
        self.last_values = {name: end.value for name, end in self._ends.items()}
        self._next_step = self.last_step + 1

    @property
    def last_step(self) -> int:
        return max((end.step for end in self._ends.values()), default=-1)

    @property
    def last_steps(self) -> dict[str, int]:
        return {name: end.step for name, end in self._ends.items()}

    def next_step(self, names: Iterable[str]) -> int:
        """The step for a line of these metrics that gives none."""
        return max([self._next_step, *(self._ends[x].step + 1 for x in names if x in self._ends)])

    def lines(self) -> list[Line]:
        return [line for line in self._loaded() if len(line) > 1]

    def add(self, step: int, values: dict[str, float], is_rewritten: bool = False) -> Line:
        """Record a report, and return its line without the values that were there already."""
        ends, steps_back = self._ends, self._steps_back
        redone = [
            x for x in steps_back if x in values and steps_back[x].step < step <= ends[x].step
        ]
        if redone:
            self._go_back(redone, step)
        appended: Line = {"step": step}
        replaced: Line = {}
        for name, value in values.items():
            end = ends.get(name)
            is_behind = end is not None and step < end.step
            is_heading = is_behind and step == 0 and name in self._earlier_metrics
            if not is_heading:
                self.last_values[name] = value
            if is_behind:
                is_enough = not is_heading and (is_rewritten or name not in self._continued)
                steps_back[name] = StepBack(step, is_enough)
            else:
                steps_back.pop(name, None)
                ends[name] = Point(step, value)

            if end is None or step > end.step:
                self._continued.add(name)
                appended[name] = value
            elif end == (step, value) and name in self._continued:
                continue  # as with an `epoch` in both lines of a step
            elif (line := self._line_of(step, name)) is None:
                appended[name] = value
            else:
                self._repeated.add((step, name))
                if line[name] != value:
                    line[name] = replaced[name] = value
                    self.is_changed = True
        if self._lines is not None:
            self._lines.append(appended)
            self._by_step[step].append(appended)
        self._next_step = step + 1
        return appended | replaced

    def finish(self) -> None:
        """Settle the open steps back at the end of an attempt, when no report can follow."""
        while enough := {x: back.step for x, back in self._steps_back.items() if back.is_enough}:
            step = max(enough.values())
            self._go_back([name for name in enough if enough[name] == step], step)

    def _go_back(self, names: list[str], step: int) -> None:
        """Drop these metrics' values after `step`, up to which the script has redone them."""
        lines = self._loaded()
        first = min(self._steps_back.pop(name).step for name in names)
        if resumed := [name for name in names if name not in self._continued]:
            self._drop_abandoned(resumed, first, step)
        for line in lines:
            for name in names if line["step"] > step else ():
                line.pop(name, None)
        self._continued.update(names)
        self._ends.clear()
        for line in lines:
            self._note_ends(line)
        for name, back in list(self._steps_back.items()):
            if name not in self._ends or back.step >= self._ends[name].step:
                del self._steps_back[name]
        self.last_values = {name: end.value for name, end in self._ends.items()}
        self.is_changed = True

    def _drop_abandoned(self, names: list[str], first: int, step: int) -> None:
        """Drop all that earlier attempts reported after the point from which this one goes on."""
        earlier = self._loaded()[: self._earlier_lines]
        has_gap = any(first < x["step"] < step and not x.keys().isdisjoint(names) for x in earlier)
        start = step if has_gap or first == 0 else first
        # By position as well as by step, since some scripts count another metric in epochs.
        position = max(
            next((n for n, x in enumerate(earlier) if name in x and x["step"] >= start), 0)
            for name in names
        )
        for line in earlier[position:]:
            for name, _ in list(_values(line)) if line["step"] >= start else ():
                if (line["step"], name) not in self._repeated:
                    del line[name]

    def _note_ends(self, line: Line) -> bool:
        """Note each metric's last point, and return whether the line only added later steps."""
        step, continues = line["step"], True
        for name, value in _values(line):
            end = self._ends.get(name)
            continues &= end is None or step > end.step
            if end is None or step >= end.step:
                self._ends[name] = Point(step, value)
        return continues

    def _line_of(self, step: int, name: str) -> Line | None:
        self._loaded()
        return next((line for line in self._by_step.get(step, ()) if name in line), None)

    def _loaded(self) -> list[Line]:
        if self._lines is None:
            self._lines = []
            for stored in self._read():
                line = {"step": stored["step"]}
                for name, value in _values(stored):
                    (self._line_of(line["step"], name) or line)[name] = value
                self._lines.append(line)
                self._by_step[line["step"]].append(line)
        return self._lines


def _values(line: Line) -> Iterator[tuple[str, float]]:
    for name, value in line.items():
        if name != "step":
            yield name, math.nan if value is None else value
