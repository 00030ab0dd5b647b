"""Schedules that the host follows: learning rate, loss scale, evaluations and saves."""

import bisect
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from launcher.config.fields import invalid
from launcher.config.sections import EvalSettings
from launcher.config.targets import as_problem, instantiate, locate
from launcher.errors import InputError
from launcher.trainer.config import schedule as kinds
from launcher.trainer.config.schedule import LossScaleSettings, ScheduleSettings
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.config.sections import CheckpointSettings, TrainSettings

Curve = Callable[[int], float]

INITIAL_DYNAMIC_SCALE = 2.0**15
MIN_DYNAMIC_SCALE = 2.0**-14
MAX_DYNAMIC_SCALE = 2.0**60


@dataclass(frozen=True)
class Length:
    """A run's length, once its data has been counted."""

    steps: int
    steps_per_epoch: int

    @classmethod
    def for_data(cls, train: TrainSettings, examples: int | None, global_batch: int) -> "Length":
        """A stream has no number of examples, and is all one epoch."""
        if examples is None:
            return cls.of(train, train.steps or 1)
        whole, rest = divmod(examples, global_batch)
        return cls.of(train, whole + bool(rest and not train.drop_remainder))

    @classmethod
    def of(cls, train: TrainSettings, steps_per_epoch: int) -> "Length":
        steps = train.steps or _whole((train.epochs or 0) * steps_per_epoch)
        return cls(max(steps, 1), steps_per_epoch)


@dataclass(frozen=True)
class Schedules:
    """A run's two schedules, over its length."""

    length: Length
    learning_rate: Curve
    loss_scale: Curve
    is_scale_dynamic: bool


def counts_in_epochs(config: TrainerConfig) -> bool:
    """Whether the schedules depend on the length of an epoch, which only the data can tell."""
    in_epochs = config.train.epochs or config.schedule.warmup_epochs
    return bool(in_epochs or _table_keys(config.schedule, "epoch"))


def estimated_length(config: TrainerConfig) -> Length:
    """A run's length before its data is counted, chosen so that every table entry shows."""
    if config.train.steps:
        epochs = max([*_table_keys(config.schedule, "epoch"), config.schedule.warmup_epochs or 0])
        return Length.of(config.train, max(int(config.train.steps // (epochs + 1)), 1))
    steps = max([*_table_keys(config.schedule, "step"), config.schedule.warmup_steps or 0])
    return Length.of(config.train, max(math.ceil(2 * steps / (config.train.epochs or 1)), 100))


def _table_keys(settings: ScheduleSettings, unit: str) -> list[int]:
    tabled: list[LossScaleSettings | kinds.Piecewise] = [settings.loss_scale]
    if isinstance(settings, kinds.Piecewise):
        tabled.append(settings)
    return [key for each in tabled if each.unit == unit for key in each.table or {}]


def _whole(steps: float) -> int:
    # In floating point, 0.29 x 100 falls just short of 29.
    return math.floor(round(steps, 6))


def warmup_steps(settings: ScheduleSettings, length: Length) -> int:
    if settings.warmup_epochs is not None:
        return _whole(settings.warmup_epochs * length.steps_per_epoch)
    if settings.warmup_fraction is not None:
        return _whole(settings.warmup_fraction * length.steps)
    return settings.warmup_steps or 0


def learning_rate_curve(settings: ScheduleSettings, length: Length) -> Curve:
    warmup = warmup_steps(settings, length)
    after_warmup = _curve_after_warmup(settings, length, warmup)
    if isinstance(settings, kinds.OwnSchedule) and "warmup_steps" in _parameters(settings):
        return after_warmup  # it was handed the warm-up, and carries it out itself

    def rate(step: int) -> float:
        if step >= warmup:
            return after_warmup(step)
        # A decay climbs towards its peak, even if its own clock is already running.
        peak = settings.learning_rate if isinstance(settings, kinds.Decay) else after_warmup(step)
        return peak * step / warmup

    return rate


def try_own_schedule(config: TrainerConfig) -> None:
    """Build a user's schedule once, to find its mistakes.

    This is no part of `make_plan`, which a worker calls before it has set JAX up.
    """
    if isinstance(config.schedule, kinds.OwnSchedule):
        learning_rate_curve(config.schedule, estimated_length(config))


def loss_scale_curve(settings: LossScaleSettings, length: Length) -> Curve:
    """The loss scale by step. For a dynamic one, which moves on the device, its initial value."""
    first = settings.value or (INITIAL_DYNAMIC_SCALE if settings.dynamic else 1.0)
    steps_per_key = length.steps_per_epoch if settings.unit == "epoch" else 1
    return _table_curve(settings.table or {}, first, steps_per_key, interpolate=False)


def _curve_after_warmup(settings: ScheduleSettings, length: Length, warmup: int) -> Curve:
    match settings:
        case kinds.Piecewise(table=table, unit=unit, interpolate=interpolate):
            steps_per_key = length.steps_per_epoch if unit == "epoch" else 1
            curve = _table_curve(table or {}, settings.learning_rate, steps_per_key, interpolate)
            if (final := settings.final_learning_rate) is None:
                return curve
            last_key = max(table or [0]) * steps_per_key
            updates = range(last_key, length.steps, settings.decay_every_steps)
            return _with_linear_end(curve, updates, final)
        case kinds.Decay(decay_from=decay_from):
            start = warmup if decay_from == "warmup_end" else 0
            return lambda step: _decayed(settings, step - start, length.steps - start)
        case kinds.OwnSchedule():
            with _any_jax_on_the_cpu():
                return _own_curve(settings, length)
        case _:
            return lambda step: settings.learning_rate


def _with_linear_end(curve: Curve, updates: range, final: float) -> Curve:
    """The rates at `updates` are evenly spaced, from the curve's own at the first to `final`."""
    first, gaps = curve(updates.start), len(updates) - 1

    def rate(step: int) -> float:
        if step < updates.start or gaps < 1:
            return curve(step)
        return first + (final - first) * min((step - updates.start) // updates.step / gaps, 1.0)

    return rate


def _decayed(settings: kinds.Decay, clock: int, steps_left: int) -> float:
    if isinstance(settings, kinds.Exponential):
        periods = clock / settings.decay_steps
        exponent = math.floor(periods) if settings.staircase else periods
        return settings.learning_rate * settings.decay_rate**exponent

    assert isinstance(settings, kinds.DecayToEnd)
    progress = min(clock / (settings.decay_steps or max(steps_left, 1)), 1.0)
    if isinstance(settings, kinds.Polynomial):
        share = (1 - progress) ** settings.power
    else:
        share = (1 + math.cos(math.pi * progress)) / 2
    end = settings.end_learning_rate
    return end + (settings.learning_rate - end) * share


def _table_curve(
    table: Mapping[int, float], first: float, steps_per_key: int, interpolate: bool
) -> Curve:
    entries = sorted({0: first, **table}.items())
    steps = [key * steps_per_key for key, _ in entries]
    values = [value for _, value in entries]

    def value_at(step: int) -> float:
        index = bisect.bisect_right(steps, step) - 1
        if not interpolate or index == len(steps) - 1:
            return values[index]
        progress = (step - steps[index]) / (steps[index + 1] - steps[index])
        return values[index] + (values[index + 1] - values[index]) * progress

    return value_at


@contextmanager
def _any_jax_on_the_cpu() -> Iterator[None]:
    """Keep a schedule that imports JAX from taking the accelerators that the workers need."""
    before = os.environ.get("JAX_PLATFORMS")
    os.environ["JAX_PLATFORMS"] = "cpu"
    try:
        yield
    finally:
        del os.environ["JAX_PLATFORMS"]
        os.environ.update({} if before is None else {"JAX_PLATFORMS": before})


def _parameters(settings: kinds.OwnSchedule) -> list[str]:
    return list(inspect.signature(locate("schedule", settings.target)).parameters)


def _own_curve(settings: kinds.OwnSchedule, length: Length) -> Curve:
    subject = f"schedule._target_={settings.target}"
    offered = {
        "learning_rate": settings.learning_rate,
        "warmup_steps": warmup_steps(settings, length),
        "total_steps": length.steps,
        "steps_per_epoch": length.steps_per_epoch,
    }
    wanted = _parameters(settings)
    if "learning_rate" not in wanted and settings.differs_from_default("learning_rate"):
        raise InputError(
            invalid(
                "schedule.learning_rate",
                settings.learning_rate,
                f"{settings.target} has no learning_rate argument; set the rate through its own "
                "arguments",
            )
        )
    arguments = {name: value for name, value in offered.items() if name in wanted}
    curve = instantiate("schedule", settings.target, arguments | settings.arguments)

    def checked(step: int) -> float:
        with as_problem(subject):
            rate = float(curve(step))
        if not 0 <= rate < math.inf:
            raise InputError(f"{subject}: gives {rate} at step {step}; a rate must be 0 or more")
        return rate

    checked(0)
    return checked


@dataclass(frozen=True)
class Cadence:
    """When something is due: at every multiple of any period, and at the end of the run."""

    periods: tuple[int, ...]
    last: int

    @classmethod
    def of(cls, settings: EvalSettings | CheckpointSettings, length: Length) -> "Cadence":
        periods = settings.every_steps, (settings.every_epochs or 0) * length.steps_per_epoch
        return cls(tuple(period for period in periods if period), length.steps)

    def next_after(self, done: int) -> int:
        return min([self.last, *((done // period + 1) * period for period in self.periods)])

    def is_due(self, done: int) -> bool:
        return self.next_after(done - 1) == done


class Breaks(Protocol):
    def next_after(self, done: int) -> int:
        """The next step that has to begin a call."""


def host_calls(start: int, stop: int, iterations: int, *breaks: Breaks) -> Iterator[range]:
    """The steps of each host call. A call ends early where something is due."""
    while start < stop:
        end = min(stop, start + iterations, *(each.next_after(start) for each in breaks))
        yield range(start, end)
        start = end
