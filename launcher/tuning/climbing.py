"""Searching a solver's parameters, one at a time and uphill, since every try costs a compile."""

import math
from collections.abc import Callable

from launcher.tuning.solvers import Params, Space

# A smaller gain is noise.
LEAST_GAIN = 0.02


def climb(space: Space, time_of: Callable[[Params], float]) -> Params:
    """`time_of` is infinite for what does not fit, and may be asked twice."""
    best = space.start
    for name, values in space.axes.items():
        here = min(range(len(values)), key=lambda index: abs(values[index] - best[name]))
        here_too = [values[here]] * (values[here] != best[name])
        for way in (here_too + list(values[:here][::-1]), values[here + 1 :]):
            for value in way:
                tried = {**best, name: value}
                if time_of(tried) < time_of(best) * (1 - LEAST_GAIN):
                    best = tried
                elif math.isfinite(time_of(best)) or value in values[here + 1 :]:
                    break  # unless nothing has fitted yet, and this is the way to less memory
            if best[name] != space.start[name]:
                break
    return best
