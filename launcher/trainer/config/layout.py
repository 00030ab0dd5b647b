"""Schemas of the groups that lay a run out on devices: `execution_mode` and `infeed`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from launcher.config.fields import Count, CountOrCounts, Fraction, Index, Settings

PipelineSchedule = Literal["interleaved", "grouped", "sequential"]
InfeedKind = Literal["per_host", "single_host", "per_core", "partitioned"]


class ModeSettings(Settings):
    kind: str
    recompute: bool = False
    offload_optimizer: bool = False


class Replicated(ModeSettings):
    kind: Literal["replicated"]
    length_buckets: tuple[Count, ...] = ()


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
    layers_per_stage: CountOrCounts | None = None
    stages: Count | None = None
    first_layer_device: Index | None = None
    heads_return: bool | None = None


class Sharded(Staged):
    kind: Literal["sharded"]


class Pipeline(Staged):
    kind: Literal["pipeline"]
    schedule: PipelineSchedule = "interleaved"
    recompute: bool = True
    scale_learning_rate: bool = False
    learning_rate_offset: Fraction = 0.25
    scale_momentum: bool = False
    momentum_offset: Fraction = 0.1
    dampening_offset: Fraction | None = None


class InfeedSettings(Settings):
    kind: InfeedKind
    parallelism: Annotated[Count, Field(le=256)] = 1
    prefetch: Index = 2
    skip_enqueue: bool = False
    benchmark_only: bool = False
