"""A sweep's axes as Optuna's distributions, and Optuna's draws as overrides."""

from collections.abc import Iterator, Mapping
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from launcher.config.override_lines import parse_line
from launcher.config.sweep import Axis, Interval, Steps, Sweep
from launcher.errors import InputError


def distributions(sweep: Sweep) -> dict[str, BaseDistribution]:
    return {axis.key: _distribution(axis) for axis in sweep.axes}


def _distribution(axis: Axis) -> BaseDistribution:
    values = axis.values
    if axis.is_log and not (isinstance(values, Interval) and values.low > 0):
        raise InputError(f"{axis.line}: only an interval above 0 can be tagged log; mend it")
    if isinstance(values, Steps):
        return IntDistribution(0, values.size - 1)  # its order means something, unlike a list's
    if isinstance(values, tuple):
        return CategoricalDistribution(tuple(dict.fromkeys(values)))
    if values.is_whole:
        return IntDistribution(int(values.low), int(values.high), log=axis.is_log)
    return FloatDistribution(values.low, values.high, log=axis.is_log)


def chosen_lines(sweep: Sweep, params: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(_line(axis, params[axis.key]) for axis in sweep.axes)


def respelled(sweep: Sweep, params: Mapping[str, Any]) -> dict[str, Any]:
    """A recorded trial may have 0.001 for the choice that was typed as 1e-3."""
    found = dict(params)
    for axis in sweep.axes:
        if isinstance(axis.values, tuple) and params.get(axis.key) not in axis.values:
            texts = (parse_line(f"key={text}", False) for text in axis.values)
            by_value = {x.get_value_element_as_str(): x.get_value_string() for x in texts}
            found[axis.key] = by_value.get(str(params.get(axis.key)), params.get(axis.key))
    return found


def _line(axis: Axis, drawn: Any) -> str:
    if isinstance(axis.values, Steps):
        return axis.at(drawn)
    # Six digits are plenty, and leave a command that can be read.
    return f"{axis.prefix}={float(f'{drawn:.6g}') if isinstance(drawn, float) else drawn}"


def probes(sweep: Sweep) -> Iterator[tuple[str, ...]]:
    """Points to check before a search: each listed value and each end, on one axis at a time."""
    extremes = {key: _extremes(each) for key, each in distributions(sweep).items()}
    first = {key: values[0] for key, values in extremes.items()}
    yield chosen_lines(sweep, first)
    for key, values in extremes.items():
        for value in values[1:]:
            yield chosen_lines(sweep, first | {key: value})


def _extremes(distribution: Any) -> tuple[Any, ...]:
    if isinstance(distribution, CategoricalDistribution):
        return tuple(distribution.choices)
    return distribution.low, distribution.high
