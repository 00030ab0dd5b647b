"""Schemas of the groups that lay a run out on devices: `execution_mode` and `infeed`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from launcher.config.fields import Count, CountOrCounts, Fraction, Index, Key, Settings

PipelineSchedule = Literal["interleaved", "grouped", "sequential"]
InfeedKind = Literal["per_host", "single_host", "per_core", "partitioned"]


class ModeSettings(Settings):
    kind: str
    recompute: bool = False
    offload_optimizer: bool = False


class Replicated(ModeSettings):
    kind: Literal["replicated"]
    length_buckets: Annotated[tuple[Count, ...], Key.TRAINING_ONLY] = ()


class Fsdp(ModeSettings):
    kind: Literal["fsdp"]
    recompute: bool = True


def _always_on(value: bool) -> bool:
    if not value:
        raise ValueError("phased always does this; leave it out, or use another execution_mode")
    return value


class Phased(ModeSettings):
    kind: Literal["phased"]
    recompute: Annotated[bool, AfterValidator(_always_on)] = True
    offload_optimizer: Annotated[bool, AfterValidator(_always_on)] = True


class Staged(ModeSettings):
    layers_per_stage: Annotated[CountOrCounts | None, Key.ALTERNATIVE] = None
    stages: Annotated[Count | None, Key.ALTERNATIVE] = None
    first_layer_device: Index | None = None
    heads_return: bool | None = None


class Sharded(Staged):
    kind: Literal["sharded"]


class Pipeline(Staged):
    kind: Literal["pipeline"]
    schedule: PipelineSchedule = "interleaved"
    recompute: bool = True
    scale_learning_rate: Annotated[bool, Key.TRAINING_ONLY] = False
    learning_rate_offset: Annotated[Fraction, Key.TRAINING_ONLY] = 0.25
    scale_momentum: Annotated[bool, Key.TRAINING_ONLY] = False
    momentum_offset: Annotated[Fraction, Key.TRAINING_ONLY] = 0.1
    dampening_offset: Annotated[Fraction | None, Key.TRAINING_ONLY] = None


class InfeedSettings(Settings):
    kind: Annotated[InfeedKind, Key.RESUMABLE]
    parallelism: Annotated[Count, Field(le=256), Key.RESUMABLE] = 1
    prefetch: Annotated[Index, Key.RESUMABLE] = 2
    skip_enqueue: Annotated[bool, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = False
    benchmark_only: Annotated[bool, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = False
