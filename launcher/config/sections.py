"""Schemas of the sections that are no groups."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from launcher.config.fields import Count, Index, Key, NonNegative, Settings, Text

LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], BeforeValidator(lambda level: str(level).lower())
]


class EvalSettings(Settings):
    every_steps: Annotated[Count | None, Key.ALTERNATIVE | Key.TRAINING_ONLY] = 250
    every_epochs: Annotated[Count | None, Key.ALTERNATIVE | Key.TRAINING_ONLY] = None
    max_examples: Annotated[Index | None, Key.FOR_VALIDATION] = None
    metric: Text = "loss"
    goal: Literal["min", "max"] | None = None
    patience: Annotated[Count | None, Key.TRAINING_ONLY] = None
    min_delta: Annotated[NonNegative, Key.TRAINING_ONLY] = 0.0


class LogSettings(Settings):
    every_steps: Annotated[Count, Key.TRAINING_ONLY] = 10
    window: Annotated[Count, Key.TRAINING_ONLY] = 1
    level: LogLevel = "info"
    tensorboard: bool = True
    histograms: Annotated[bool, Key.TRAINING_ONLY | Key.TRAINER_ONLY] = False
    wandb: Text | None = None


class SearchSettings(Settings):
    trials: Annotated[Count, Field(le=100_000)] | None = None
    objective: Text | None = None
    goal: Literal["min", "max"] | None = None
    sampler: Literal["tpe", "random"] = "tpe"
    seed: Index = 0
    startup_trials: Index = 5
    prune: bool = False
    prune_after_steps: Index = 0
