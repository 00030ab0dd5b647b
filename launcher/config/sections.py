"""Schemas of the sections that are no groups."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from launcher.config.fields import Count, Index, NonNegative, Positive, Settings, Text

LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], BeforeValidator(lambda level: str(level).lower())
]


class BatchSettings(Settings):
    micro: Count | None = None
    accumulation: Count | None = None
    replicas: Count | None = None
    global_size: Count | None = None
    device_iterations: Count = 1


class TrainSettings(Settings):
    steps: Count | None = 500
    epochs: Positive | None = None
    shuffle: bool = True
    drop_remainder: bool = True


class InferenceSettings(Settings):
    enabled: bool = False
    passes: Count = 1
    low_latency: bool = False
    realtime: bool = False


class EvalSettings(Settings):
    every_steps: Count | None = 250
    every_epochs: Count | None = None
    max_examples: Index | None = None
    metric: Text = "loss"
    goal: Literal["min", "max"] | None = None
    patience: Count | None = None
    min_delta: NonNegative = 0.0


class LogSettings(Settings):
    every_steps: Count = 10
    window: Count = 1
    level: LogLevel = "info"
    tensorboard: bool = True
    histograms: bool = False
    wandb: Text | None = None


class CheckpointSettings(Settings):
    every_steps: Count | None = None
    every_epochs: Count | None = None
    every_minutes: Positive | None = 10.0
    keep_last: Index = 2
    keep_best: bool = False

    def keeps_best(self, evaluation: EvalSettings) -> bool:
        """Whether the best checkpoint is kept, and is the run's result."""
        return self.keep_best or evaluation.patience is not None


def _golden_version(value: Any) -> Any:
    if value not in (None, "latest") and not (type(value) is int and 0 <= value < 2**31):
        raise ValueError("should be latest, or the number of a golden version")
    return value


class SearchSettings(Settings):
    trials: Annotated[Count, Field(le=100_000)] | None = None
    objective: Text | None = None
    goal: Literal["min", "max"] | None = None
    sampler: Literal["tpe", "random"] = "tpe"
    seed: Index = 0
    startup_trials: Index = 5
    prune: bool = False
    prune_after_steps: Index = 0


class TuningSettings(Settings):
    golden: Annotated[Any, AfterValidator(_golden_version)] = None
    db: Text | None = None
    arch: Text | None = None
