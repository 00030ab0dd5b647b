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
        start = best[name]
        # The values rise in memory, which for stages and recomputation means that they fall.
        below = [x for x in values if x != start and (x < start) == (values[0] < values[-1])]
        smaller, larger = below[::-1], [x for x in values if x != start and x not in below]
        for value in smaller:
            if time_of({**best, name: value}) < time_of(best) * (1 - LEAST_GAIN):
                best = {**best, name: value}
            elif math.isfinite(time_of(best)):  # until something fits, go on to less memory
                break
        for value in larger if best[name] == start else ():
            if not time_of({**best, name: value}) < time_of(best) * (1 - LEAST_GAIN):
                break
            best = {**best, name: value}
    return best
