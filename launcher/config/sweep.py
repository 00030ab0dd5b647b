"""Expanding Hydra's sweep grammar into the overrides of single points."""

import dataclasses
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import cast

from hydra.core.override_parser.types import Glob, IntervalSweep, Override, RangeSweep

from launcher.config import overrides as value_overrides
from launcher.config.app_lines import as_typed
from launcher.config.compose import Composer
from launcher.config.override_lines import key_of, without_secrets
from launcher.config.typed_text import value_of
from launcher.errors import InputError, nearest, refuse

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Steps:
    """A range, counted in decimals so that range(0.1,0.35,0.1) holds 0.3. It is never stored."""

    start: Decimal
    step: Decimal
    size: int
    is_whole: bool

    def __getitem__(self, index: int) -> str:
        number = self.start + index * self.step
        return str(int(number) if self.is_whole else float(number))


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    is_whole: bool


@dataclass(frozen=True)
class Axis:
    """One swept override."""

    line: str
    prefix: str  # all that stands before the equals sign
    values: tuple[str, ...] | Steps | Interval
    is_log: bool

    @property
    def key(self) -> str:
        return key_of(self.prefix)

    @property
    def size(self) -> int:
        assert not isinstance(self.values, Interval)
        return self.values.size if isinstance(self.values, Steps) else len(self.values)

    def at(self, index: int) -> str:
        assert not isinstance(self.values, Interval)
        return f"{self.prefix}={self.values[index]}"


@dataclass(frozen=True)
class Sweep:
    """Overrides in the order that they were typed, some of them swept."""

    lines: tuple[str, ...]
    axes: tuple[Axis, ...]

    def overrides(self, chosen: Sequence[str]) -> tuple[str, ...]:
        """The lines of the point that has one chosen line for each axis."""
        in_place_of = {axis.line: line for axis, line in zip(self.axes, chosen, strict=True)}
        return tuple(in_place_of.get(line, line) for line in self.lines)

    def grid(self, zipped: Sequence[Sequence[str]] = ()) -> Iterator[tuple[str, ...]]:
        """Every combination of chosen lines. The keys of each zipped group move together."""
        refuse(self._search_problems())
        groups = self._groups(zipped)
        sizes = [group[0].size for group in groups]
        if (count := math.prod(sizes)) > MAX_POINTS:
            raise InputError(
                f"-m: {' x '.join(map(str, sizes))} makes {count:,} points, past the limit of "
                f"{MAX_POINTS:,}; sweep fewer values, or sample them with search.trials=N"
            )
        group_of = {axis.line: n for n, group in enumerate(groups) for axis in group}
        for indices in itertools.product(*map(range, sizes)):
            yield tuple(axis.at(indices[group_of[axis.line]]) for axis in self.axes)

    def _search_problems(self) -> Iterator[str]:
        for axis in self.axes:
            if isinstance(axis.values, Interval) or axis.is_log:
                line = as_typed(axis.line)
                yield f"{line}: is for a search; add search.trials=N, or list the values"

    def _groups(self, zipped: Sequence[Sequence[str]]) -> list[list[Axis]]:
        left = {axis.key: axis for axis in self.axes}
        groups = []
        for keys in zipped:
            refuse(
                f"--zip-keys {key}: is not swept, or is named twice"
                + (f"; did you mean {as_typed(nearest(key, left))}?" if left else "")
                for key in keys
                if key not in left or keys.count(key) > 1
            )
            group = [left.pop(key) for key in keys]
            if len({axis.size for axis in group}) > 1:
                sizes = ", ".join(f"{as_typed(axis.key)} has {axis.size}" for axis in group)
                raise InputError(f"--zip: pairs up values, but {sizes}; give each as many")
            groups += [group] if group else []
        groups += [[axis] for axis in left.values()]
        return sorted(groups, key=lambda group: min(map(self.axes.index, group)))


def read_sweep(composer: Composer, lines: Sequence[str]) -> Sweep:
    """Find the swept lines. One that cannot be parsed is kept, for planning to report."""
    lines = [*map(without_secrets, lines)]
    parsed = {line: value_overrides.parse([line], []) for line in lines}
    swept = {line: found[0] for line, found in parsed.items() if found and _is_swept(found[0])}
    keys = [key_of(line) for line in parsed]
    refuse(
        f"{as_typed(line)}: {as_typed(key_of(line))} is given more than once; "
        "join the values in one sweep"
        for line in swept
        if keys.count(key_of(line)) > 1
    )
    axes = tuple(_axis(composer, line, override) for line, override in swept.items())
    refuse(
        f"{as_typed(axis.line)}: holds no values; check it"
        for axis in axes
        if not isinstance(axis.values, Interval) and axis.size == 0
    )
    return Sweep(tuple(lines), axes)


def with_declared_sweep(composer: Composer, lines: Sequence[str]) -> tuple[list[str], bool]:
    """Add a YAML file's `hydra.sweeper.params`, and say whether its `hydra.mode` stands for -m."""
    fixed = [line for line in lines if not any(map(_is_swept, value_overrides.parse([line], [])))]
    params, is_multirun = composer.declared_sweep(fixed)
    typed = set(map(key_of, lines))
    return [*(line for line in params if key_of(line) not in typed), *lines], is_multirun


def declared_sweeps(composer: Composer, lines: Sequence[str]) -> list[Sweep]:
    """The sweep of a command with -m. Where swept options declare different ones, one for each."""
    branches = list(_branches(composer, lines, ()))
    first = branches[0][1]
    if all(declared == first for _, declared in branches):
        return [read_sweep(composer, [*first, *lines])]
    return [
        _narrowed(read_sweep(composer, [*declared, *lines]), chosen)
        for chosen, declared in branches
    ]


def _branches(
    composer: Composer, lines: Sequence[str], chosen: Sequence[str]
) -> Iterator[tuple[Sequence[str], list[str]]]:
    """Each combination of the swept options, and the lines that the files then declare."""
    sweep = read_sweep(composer, lines)
    options = Sweep(sweep.lines, option_axes(composer, sweep))
    for combination in options.grid():
        fixed = options.overrides(combination)
        declared = with_declared_sweep(composer, fixed)[0][: -len(fixed) or None]
        # A file may sweep over recipes too, whose own lines then win over the rest of its lines.
        if own := [axis.line for axis in option_axes(composer, read_sweep(composer, declared))]:
            for all_chosen, inner in _branches(composer, [*own, *fixed], [*chosen, *combination]):
                order = [key_of(line) for line in [*declared, *inner]]
                yield all_chosen, sorted([*own, *inner], key=lambda x: order.index(key_of(x)))
        else:
            yield [*chosen, *combination], declared


def option_axes(composer: Composer, sweep: Sweep) -> tuple[Axis, ...]:
    """The axes that choose among a group's options."""
    return tuple(
        axis
        for axis in sweep.axes
        if isinstance(axis.values, tuple)
        and not axis.is_log
        and composer.is_group(axis.key.partition("@")[0].replace(".", "/"))
    )


def _narrowed(sweep: Sweep, chosen: Sequence[str]) -> Sweep:
    values = {key_of(line): (line.partition("=")[2],) for line in chosen}
    axes = (dataclasses.replace(x, values=values.get(x.key, x.values)) for x in sweep.axes)
    return Sweep(sweep.lines, tuple(axes))


def _is_swept(override: Override) -> bool:
    return override.is_sweep_override()


def _axis(composer: Composer, line: str, override: Override) -> Axis:
    sweep = override.value()
    values: tuple[str, ...] | Steps | Interval
    if isinstance(sweep, Glob):
        values = tuple(sweep.filter(composer.options(override.key_or_group.replace(".", "/"))))
    elif isinstance(sweep, IntervalSweep):
        ends = cast(tuple[float, float], (sweep.start, sweep.end))
        if not (all(map(math.isfinite, ends)) and ends[0] < ends[1]):
            raise InputError(f"{as_typed(line)}: should go from a lower number to a higher one")
        low, high = map(value_of, ends)
        values = Interval(low, high, is_whole=all(isinstance(end, int) for end in ends))
    elif isinstance(sweep, RangeSweep):
        values = steps = _steps(line, sweep)
        if sweep.shuffle and steps.size <= MAX_POINTS:
            values = tuple(steps[n] for n in random.sample(range(steps.size), steps.size))
    else:
        values = tuple(override.sweep_string_iterator())
    return Axis(line, line.partition("=")[0], values, "log" in getattr(sweep, "tags", ()))


def _steps(line: str, sweep: RangeSweep) -> Steps:
    numbers = cast(tuple[float, ...], (sweep.start, sweep.stop, sweep.step))
    if sweep.step == 0 or not all(map(math.isfinite, numbers)):
        raise InputError(
            f"{as_typed(line)}: never ends; give it finite ends and a step other than 0"
        )
    start, stop, step = (Decimal(str(number)) for number in numbers)
    is_whole = all(isinstance(number, int) for number in numbers)
    return Steps(start, step, max(math.ceil((stop - start) / step), 0), is_whole)
