"""Timing a call that has been warmed up."""

import itertools
import statistics
import time
from collections.abc import Callable

MIN_CALLS = 3


def median_milliseconds(call: Callable[[], object], seconds: float) -> float:
    """The median time of a call, repeated for about so long. The first is not counted."""
    call()
    times = [time.perf_counter()]
    while len(times) <= MIN_CALLS or times[-1] - times[0] < seconds:
        call()
        times.append(time.perf_counter())
    taken = (later - earlier for earlier, later in itertools.pairwise(times))
    return float(f"{1000 * statistics.median(taken):.6g}")
