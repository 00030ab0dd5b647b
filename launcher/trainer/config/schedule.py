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
    table: Annotated[dict[Index, Positive] | None, Key.TABLE] = None
    unit: Unit = "step"
    dynamic: bool | None = None
    growth_interval: Count = 2000


class ScheduleSettings(Settings):
    learning_rate: NonNegative = 0.001
    warmup_steps: Annotated[Index | None, Key.ALTERNATIVE] = None
    warmup_epochs: Annotated[NonNegative | None, Key.ALTERNATIVE] = None
    warmup_fraction: Annotated[Fraction | None, Key.ALTERNATIVE] = None
    start_epoch: Index = 0
    loss_scale: LossScaleSettings = LossScaleSettings.model_construct()


class Constant(ScheduleSettings):
    kind: Literal["constant"]


class Piecewise(ScheduleSettings):
    kind: Literal["piecewise"]
    table: Annotated[dict[Index, NonNegative] | None, Key.TABLE] = None
    unit: Unit = "step"
    interpolate: bool = False
    final_learning_rate: NonNegative | None = None
    decay_every_steps: Count = 1


class Decay(ScheduleSettings):
    warmup_fraction: Annotated[Fraction | None, Key.ALTERNATIVE] = 0.1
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
