"""Optuna's side of a search: a sweep's axes as distributions, and its draws as overrides.

The runs' folders are the truth, so each question gets a study built from them. That way any
process can draw the next trial, and a resumed search goes on as an unbroken one.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from launcher.config.app_lines import as_typed
from launcher.config.override_lines import parse_line
from launcher.config.sections import SearchSettings
from launcher.config.sweep import Axis, Interval, Steps, Sweep
from launcher.errors import InputError


def distributions(sweep: Sweep) -> dict[str, BaseDistribution]:
    return {axis.key: _distribution(axis) for axis in sweep.axes}


def _distribution(axis: Axis) -> BaseDistribution:
    values = axis.values
    if axis.is_log and not (isinstance(values, Interval) and values.low > 0):
        raise InputError(
            f"{as_typed(axis.line)}: only an interval above 0 can be tagged log; mend it"
        )
    if isinstance(values, Steps):
        return IntDistribution(0, values.size - 1)  # its order means something, unlike a list's
    if isinstance(values, tuple):
        return CategoricalDistribution(tuple(dict.fromkeys(values)))
    if values.is_whole:
        return IntDistribution(int(values.low), int(values.high), log=axis.is_log)
    return FloatDistribution(values.low, values.high, log=axis.is_log)


def chosen_lines(sweep: Sweep, params: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(_line(axis, params[axis.key]) for axis in sweep.axes)


def as_typed_choices(sweep: Sweep, params: Mapping[str, Any]) -> dict[str, Any]:
    """A trial's parameters with each choice as it was typed: a record may have 0.001 for 1e-3."""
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


optuna.logging.set_verbosity(optuna.logging.ERROR)

MAX_DRAWS = 50


@dataclass(frozen=True)
class Outcome:
    """What Optuna is told of one trial."""

    params: Mapping[str, Any]
    state: TrialState
    value: float | None = None
    curve: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    settings: SearchSettings
    goal: str
    space: dict[str, BaseDistribution]
    outcomes: Sequence[Outcome]

    def draws(self) -> Iterator[dict[str, Any]]:
        """The sampler's choice, and then random ones, for when that has been tried already."""
        seeds = random.Random(f"{self.settings.seed} {len(self.outcomes)}")
        study = self._build()
        for number in range(MAX_DRAWS):
            seed = seeds.getrandbits(32)
            if number == 0 and self.settings.sampler == "tpe":
                startup = self.settings.startup_trials
                study.sampler = optuna.samplers.TPESampler(n_startup_trials=startup, seed=seed)
            else:
                study.sampler = optuna.samplers.RandomSampler(seed)
            yield study.ask(self.space).params

    def should_prune(self, running: Outcome) -> bool:
        pruner = optuna.pruners.MedianPruner(
            n_startup_trials=max(self.settings.startup_trials, 1),
            n_warmup_steps=self.settings.prune_after_steps,
        )
        return pruner.prune(self._build(), self._frozen(running))

    def _build(self) -> optuna.Study:
        study = optuna.create_study(direction="minimize" if self.goal == "min" else "maximize")
        study.add_trials(map(self._frozen, self.outcomes))
        return study

    def _frozen(self, outcome: Outcome) -> FrozenTrial:
        state, value = outcome.state, outcome.value
        if state == TrialState.FAIL:
            # Optuna learns nothing from a failure, and would go back to where runs diverge.
            state, value = TrialState.PRUNED, None
        return optuna.trial.create_trial(
            state=state,
            value=value if value is not None and math.isfinite(value) else None,
            params=dict(outcome.params),
            distributions=self.space,
            intermediate_values=dict(outcome.curve),
        )
