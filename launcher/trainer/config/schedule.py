"""Schemas of the `schedule` group."""

from typing import Literal

from pydantic import ConfigDict

from launcher.config.fields import (
    Count,
    Fraction,
    Index,
    NonNegative,
    Positive,
    Settings,
    TargetSettings,
    Unit,
)


class LossScaleSettings(Settings):
    value: Positive | None = None
    table: dict[Index, Positive] | None = None
    unit: Unit = "step"
    dynamic: bool | None = None
    growth_interval: Count = 2000


class ScheduleSettings(Settings):
    learning_rate: NonNegative = 0.001
    warmup_steps: Index | None = None
    warmup_epochs: NonNegative | None = None
    warmup_fraction: Fraction | None = None
    start_epoch: Index = 0
    loss_scale: LossScaleSettings = LossScaleSettings.model_construct()


class Constant(ScheduleSettings):
    kind: Literal["constant"]


class Piecewise(ScheduleSettings):
    kind: Literal["piecewise"]
    table: dict[Index, NonNegative] | None = None
    unit: Unit = "step"
    interpolate: bool = False
    final_learning_rate: NonNegative | None = None
    decay_every_steps: Count = 1


class Decay(ScheduleSettings):
    warmup_fraction: Fraction | None = 0.1
    decay_from: Literal["warmup_end", "start"] = "warmup_end"


class Exponential(Decay):
    kind: Literal["exponential"]
    decay_rate: Fraction = 0.9
    decay_steps: Count = 100
    staircase: bool = True


class DecayToEnd(Decay):
    end_learning_rate: NonNegative = 0.0
    decay_steps: Count | None = None


class Cosine(DecayToEnd):
    kind: Literal["cosine"]


class Polynomial(DecayToEnd):
    kind: Literal["polynomial"]
    power: Positive = 1.0


class OwnSchedule(ScheduleSettings, TargetSettings):
    model_config = ConfigDict(extra="allow")
