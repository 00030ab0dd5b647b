"""Laying out charts. The template draws what is worked out here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.values import format_value

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 500, 12, 262
MAX_POINTS_PER_LINE = 300
MAX_LABELS = 8
LABEL_LENGTH = 14


@dataclass(frozen=True)
class Series:
    """One run's points. `run` is its row in the table."""

    run: int
    label: str
    points: Sequence[tuple[Any, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]  # in pixels


class NumberScale:
    """An axis, logarithmic if its values are positive and span a ratio above `log_from`."""

    def __init__(self, values: Sequence[float], start: float, end: float, log_from: float) -> None:
        self._is_log = min(values) > 0 and max(values) / min(values) > log_from
        self._is_whole = all(type(value) is int for value in values)
        low, high = self._warp(min(values)), self._warp(max(values))
        margin = (high - low) * 0.04 or abs(low) * 0.1 or 1.0
        self._low, self._high, self._start, self._end = low - margin, high + margin, start, end

    def __call__(self, value: float) -> float:
        share = (self._warp(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        span = self._high - self._low
        if self._is_log:
            powers = range(math.floor(self._low), math.ceil(self._high), math.ceil(span / 6))
            values = [f * 10.0**power for power in powers for f in ((1,) if span > 3 else (1, 3))]
        else:
            unit = 10 ** math.floor(math.log10(span / 6))
            step = next(unit * f for f in (1, 2, 5, 10) if span / (unit * f) <= 6)
            step = max(step, 1) if self._is_whole else step
            values = [
                n * step for n in range(math.ceil(self._low / step), int(self._high / step) + 1)
            ]
        return [(self(v), f"{v:g}") for v in values if self._low <= self._warp(v) <= self._high]

    def _warp(self, value: float) -> float:
        return math.log10(value) if self._is_log else value


class NameScale:
    def __init__(self, values: Sequence[Any], start: float, end: float) -> None:
        names = sorted(set(map(format_value, values)))
        width = (end - start) / len(names)
        self._places = {name: round(start + (n + 0.5) * width, 1) for n, name in enumerate(names)}

    def __call__(self, value: Any) -> float:
        return self._places[format_value(value)]

    def ticks(self) -> list[tuple[float, str]]:
        labelled = list(self._places.items())[:: math.ceil(len(self._places) / MAX_LABELS)]
        return [(x, n if len(n) <= LABEL_LENGTH else f"…{n[-LABEL_LENGTH:]}") for n, x in labelled]


def lay_out(title: str, x_title: str, series: Sequence[Series]) -> Chart | None:
    """A chart of these series in pixels, or None if there is nothing finite to draw."""
    drawn = [Series(each.run, each.label, _thinned(each.points)) for each in series]
    drawn = [each for each in drawn if each.points]
    if not drawn:
        return None
    xs, ys = zip(*(point for each in drawn for point in each.points), strict=True)
    x_scale: NumberScale | NameScale
    if all(type(x) in (int, float) for x in xs):
        x_scale = NumberScale(xs, LEFT, RIGHT, log_from=math.inf if x_title == "step" else 9)
    else:
        x_scale = NameScale(xs, LEFT, RIGHT)
    y_scale = NumberScale(ys, BOTTOM, TOP, log_from=math.inf if title == "learning_rate" else 30)
    in_pixels = [
        Series(each.run, each.label, [(x_scale(x), y_scale(y)) for x, y in each.points])
        for each in drawn
    ]
    return Chart(title, x_title, x_scale.ticks(), y_scale.ticks(), in_pixels)


def _thinned(points: Sequence[tuple[Any, float]]) -> list[tuple[Any, float]]:
    """Downsample a curve. Each stretch keeps its extremes, so that a spike stays in sight."""
    finite = [point for point in points if math.isfinite(point[1])]
    if len(finite) <= MAX_POINTS_PER_LINE:
        return finite
    size, kept = math.ceil(2 * len(finite) / MAX_POINTS_PER_LINE), {finite[0], finite[-1]}
    for start in range(0, len(finite), size):
        stretch = sorted(finite[start : start + size], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)
