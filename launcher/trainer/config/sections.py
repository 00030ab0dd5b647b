"""Schemas of the trainer's sections that are no groups."""

from typing import Annotated, Any

from pydantic import AfterValidator

from launcher.config.fields import BelowOne, Count, Index, Key, Positive, Settings, Text
from launcher.config.sections import EvalSettings


class BatchSettings(Settings):
    micro: Count | None = None
    """Examples per replica at a time; null is 16, or fewer if global_size or the automatic layout
    asks for it."""
    accumulation: Annotated[Count | None, Key.ALTERNATIVE] = None
    """Micro batches per update; null is 1 or what fills an IPU pipeline, or follows from
    global_size."""
    replicas: Count | None = None
    """Copies of the model; null fills the GPUs or TPU chips, and is otherwise 1 per host or the
    automatic layout's choice."""
    global_size: Annotated[Count | None, Key.ALTERNATIVE] = None
    """Examples per weight update: micro x accumulation x replicas."""
    device_iterations: Count = 1
    """Weight updates per host call."""


class AutoLayoutSettings(Settings):
    replicas: Count | None = None
    """Filled in by the launcher: its choice on a CPU, where batch.replicas is left out."""
    micro: Count | None = None
    """Filled in by the launcher: the same for batch.micro."""
    length_buckets: tuple[Count, ...] | None = None
    """Filled in by the launcher: the same for execution_mode.length_buckets."""


class TrainSettings(Settings):
    steps: Annotated[Count | None, Key.ALTERNATIVE | Key.RESUMABLE | Key.EXTENDS] = 500
    """Length in weight updates."""
    epochs: Annotated[Positive | None, Key.ALTERNATIVE | Key.RESUMABLE | Key.EXTENDS] = None
    """Length in passes over the data, in place of steps."""
    shuffle: bool = True
    """A new order of examples in each epoch."""
    shuffle_blocks: Count = 16
    """Examples that have block_sizes are shuffled within windows of this many blocks."""
    drop_remainder: bool = True
    """false fills an epoch's last batch with its first examples."""


class EmaSettings(Settings):
    decay: BelowOne | None = None
    """Keep a moving average of the weights, which is then evaluated and exported."""


class InferenceSettings(Settings):
    enabled: Annotated[bool, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = False
    """Train nothing; score and time the model on the held-out data."""
    passes: Count = 1
    """How often to go through that data."""
    low_latency: bool = False
    """Hand over one micro batch at a time, and wait for its result."""
    realtime: bool = False
    """Ask the kernel for real-time scheduling, where the process is allowed it."""


class CheckpointSettings(Settings):
    every_steps: Count | None = None
    """Save this often; there is always a save at the end and on a signal."""
    every_epochs: Count | None = None
    """Save after this many epochs."""
    every_minutes: Positive | None = 10.0
    """Save when the last save is this old."""
    keep_last: Index = 2
    """How many of the newest to keep; 0 without keep_best or eval.patience saves nothing."""
    keep_best: bool = False
    """Also keep the best by eval.metric, as the run's result."""

    def keeps_best(self, evaluation: EvalSettings) -> bool:
        """Whether the best checkpoint is kept, and is the run's result."""
        return self.keep_best or evaluation.patience is not None


def _golden_version(value: Any) -> Any:
    if value not in (None, "latest") and not (type(value) is int and 0 <= value < 2**31):
        raise ValueError("should be latest, or the number of a golden version")
    return value


class TuningSettings(Settings):
    golden: Annotated[Any, AfterValidator(_golden_version)] = None
    """latest, or a version: take the fastest known layout from the tuning database."""
    db: Text | None = None
    """A file or a PostgreSQL URL; null is $LAUNCHER_TUNING_DB, or else outputs/tuning.db."""
    arch: Text | None = None
    """Whose measurements to go by, as launcher tune status names them; null is this machine's, or
    the only ones."""
