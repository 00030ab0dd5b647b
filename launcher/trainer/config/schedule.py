"""Schemas of the `schedule` group."""

from typing import Annotated, Literal

from pydantic import ConfigDict

from launcher.config.fields import (
    Count,
    Fraction,
    Index,
    Key,
    NonNegative,
    Positive,
    Settings,
    TargetSettings,
    Unit,
)


class LossScaleSettings(Settings):
    value: Positive | None = None
    """The scale, or the first one; null is 1, 32768 when dynamic, or 128 for float16 on an IPU."""
    table: Annotated[dict[Index, Positive] | None, Key.TABLE] = None
    """Such as {0: 128, 500: 1024}; each value holds until the next key."""
    unit: Unit = "step"
    """What the table's keys count: step or epoch."""
    dynamic: bool | None = None
    """Halve and skip on overflow; null is true for float16 with no value or table, except on an
    IPU."""
    growth_interval: Count = 2000
    """Dynamic: double the scale after this many good steps."""


class ScheduleSettings(Settings):
    learning_rate: NonNegative = 0.001
    """The peak rate."""
    warmup_steps: Annotated[Index | None, Key.ALTERNATIVE] = None
    """Rise from 0 over this many steps."""
    warmup_epochs: Annotated[NonNegative | None, Key.ALTERNATIVE] = None
    """Rise from 0 over this many epochs."""
    warmup_fraction: Annotated[Fraction | None, Key.ALTERNATIVE | Key.PER_OPTION] = None
    """Warm up over this share of the run."""
    start_epoch: Index = 0
    """Skip the steps, data and schedules of the epochs before this one."""
    loss_scale: LossScaleSettings = LossScaleSettings.model_construct()


class Constant(ScheduleSettings):
    kind: Literal["constant"]


class Piecewise(ScheduleSettings):
    kind: Literal["piecewise"]
    table: Annotated[dict[Index, NonNegative] | None, Key.TABLE] = None
    """Such as {0: 1.0e-4, 100: 1.0e-3}."""
    unit: Unit = "step"
    """What the table's keys count: step or epoch."""
    interpolate: bool = False
    """true draws straight lines between the entries."""
    final_learning_rate: NonNegative | None = None
    """Go from the last entry to this in a straight line, by the end of the run."""
    decay_every_steps: Count = 1
    """Steps for which each rate on that line is held."""


class Decay(ScheduleSettings):
    warmup_fraction: Annotated[Fraction | None, Key.ALTERNATIVE] = 0.1
    """Warm up over this share of the run, unless steps or epochs are given."""
    decay_from: Literal["warmup_end", "start"] = "warmup_end"
    """When the decay's clock starts: warmup_end or start."""


class Exponential(Decay):
    kind: Literal["exponential"]
    decay_rate: Fraction = 0.9
    """The factor per decay_steps."""
    decay_steps: Count = 100
    """Steps per factor."""
    staircase: bool = True
    """false decays a little at every step."""


class DecayToEnd(Decay):
    end_learning_rate: NonNegative = 0.0
    """Reached after decay_steps, and then held."""
    decay_steps: Count | None = None
    """null decays until the end of the run."""


class Cosine(DecayToEnd):
    kind: Literal["cosine"]


class Polynomial(DecayToEnd):
    kind: Literal["polynomial"]
    power: Positive = 1.0
    """1 is a straight line."""


class OwnSchedule(ScheduleSettings, TargetSettings):
    model_config = ConfigDict(extra="allow")
