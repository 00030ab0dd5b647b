"""Schemas of the trainer's sections that are no groups."""

from typing import Annotated, Any

from pydantic import AfterValidator

from launcher.config.fields import Count, Index, Key, Positive, Settings, Text
from launcher.config.sections import EvalSettings


class BatchSettings(Settings):
    micro: Count | None = None
    accumulation: Annotated[Count | None, Key.ALTERNATIVE] = None
    replicas: Count | None = None
    global_size: Annotated[Count | None, Key.ALTERNATIVE] = None
    device_iterations: Count = 1


class TrainSettings(Settings):
    steps: Annotated[Count | None, Key.ALTERNATIVE | Key.RESUMABLE | Key.EXTENDS] = 500
    epochs: Annotated[Positive | None, Key.ALTERNATIVE | Key.RESUMABLE | Key.EXTENDS] = None
    shuffle: bool = True
    drop_remainder: bool = True


class InferenceSettings(Settings):
    enabled: Annotated[bool, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = False
    passes: Count = 1
    low_latency: bool = False
    realtime: bool = False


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


class TuningSettings(Settings):
    golden: Annotated[Any, AfterValidator(_golden_version)] = None
    db: Text | None = None
    arch: Text | None = None
