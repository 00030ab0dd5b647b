"""Curves as the page stores them: few points, of few digits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

MAX_POINTS = 300
# The steps, and the values. None stands for one that is not finite.
Curve = tuple[list[int], list[float | None]]


@dataclass(frozen=True)
class Chart:
    """Named curves over steps, such as the norms of a run's layers."""

    title: str
    curves: Mapping[str, Curve]


def thinned(values: Mapping[int, float], most: int = MAX_POINTS) -> Curve:
    """Each stretch of steps keeps its extremes, so that a spike or a NaN stays in sight."""
    steps = kept = list(values)
    if len(steps) > most:
        size, chosen = math.ceil(2 * len(steps) / most), {steps[0], steps[-1]}
        for start in range(0, len(steps), size):
            stretch = steps[start : start + size]
            finite = [step for step in stretch if math.isfinite(values[step])]
            chosen.update(f(finite, key=values.__getitem__) for f in (min, max) if finite)
            chosen.update([step for step in stretch if not math.isfinite(values[step])][:1])
        kept = sorted(chosen)
    return kept, [float(f"{values[x]:.6g}") if math.isfinite(values[x]) else None for x in kept]
