"""The solvers, which are the ways to do each kind of work, and the search of their parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.config.values import format_value
from launcher.errors import InputError, nearest

Params = Mapping[str, Any]

AS_GIVEN = "AsGiven"
# A smaller gain is noise.
MIN_GAIN = 0.02


@dataclass(frozen=True)
class Solver:
    name: str
    kind: str
    algorithm: str
    is_tunable: bool = False


SOLVERS = {
    each.name: each
    for each in (
        Solver(AS_GIVEN, "training", "given"),
        Solver("Replicated", "training", "replicated", is_tunable=True),
        Solver("ReplicatedRecompute", "training", "replicated", is_tunable=True),
        Solver("Bucketed", "training", "replicated", is_tunable=True),
        Solver("Fsdp", "training", "fsdp", is_tunable=True),
        Solver("Tensor", "training", "fsdp", is_tunable=True),
        Solver("Pipeline", "training", "pipeline", is_tunable=True),
        Solver("Phased", "training", "phased", is_tunable=True),
        Solver("InPlace", "training", "given", is_tunable=True),
        Solver("DirectNCHW", "convolution", "Direct"),
        Solver("DirectNHWC", "convolution", "Direct"),
        Solver("Im2col", "convolution", "GEMM", is_tunable=True),
        Solver("ShiftedMatmuls", "convolution", "ImplicitGEMM"),
        Solver("Fft", "convolution", "FFT"),
        Solver("Winograd", "convolution", "Winograd"),
        Solver("OnePass", "batch_norm", "BatchNorm"),
        Solver("TwoPass", "batch_norm", "BatchNorm"),
        Solver("GivenStatistics", "batch_norm", "BatchNorm"),
    )
}


@dataclass(frozen=True)
class Space:
    """Where a search starts, and the values of each parameter from the least memory to the most."""

    start: Params = field(default_factory=dict)
    axes: Mapping[str, Sequence[Any]] = field(default_factory=dict)


def as_overrides(params: Params) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in params.items())


def named(names: str) -> list[Solver]:
    by_name = {name.lower(): solver for name, solver in SOLVERS.items()}
    words = [word.strip() for word in names.split(",") if word.strip()] or [names]
    if unknown := [word for word in words if word.lower() not in by_name]:
        raise InputError(
            f"--solvers {unknown[0]}: is no solver; did you mean {nearest(unknown[0], SOLVERS)}? "
            f"There are: {', '.join(SOLVERS)}"
        )
    return [by_name[word.lower()] for word in words]


def of_algorithm(name: str) -> list[Solver]:
    """An algorithm's solvers. MIOpen's names will do, such as miopenConvolutionAlgoGEMM."""
    family = name.lower().rpartition("algo")[2]
    if solvers := [each for each in SOLVERS.values() if each.algorithm.lower() == family]:
        return solvers
    known = dict.fromkeys(each.algorithm for each in SOLVERS.values())
    raise InputError(f"--algo {name}: is no algorithm; there are: {', '.join(known)}")


def climb(space: Space, time_of: Callable[[Params], float]) -> Params:
    """The best parameters by hill climbing, one at a time, since every try costs a compile.

    `time_of` is infinite for what does not fit, and may be asked twice.
    """
    best = space.start
    for name, values in space.axes.items():
        start = best[name]
        # The values rise in memory, which for stages and recomputation means that they fall.
        below = [x for x in values if x != start and (x < start) == (values[0] < values[-1])]
        smaller, larger = below[::-1], [x for x in values if x != start and x not in below]
        for value in smaller:
            if time_of({**best, name: value}) < time_of(best) * (1 - MIN_GAIN):
                best = {**best, name: value}
            elif math.isfinite(time_of(best)):  # until something fits, go on to less memory
                break
        for value in larger if best[name] == start else ():
            if not time_of({**best, name: value}) < time_of(best) * (1 - MIN_GAIN):
                break
            best = {**best, name: value}
    return best
