"""The schema of `hardware=ipu_*`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launcher.config.fields import Count, Index, Key, Positive, Words
from launcher.config.hardware import HardwareSettings

Proportion = Annotated[Positive, Field(le=1)]


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class Ipu(HardwareSettings):
    kind: Literal["ipu"]
    hosts: Literal[1] = 1
    model_version: Literal["ipu1", "ipu2", "ipu21"] | None = None
    python: Annotated[Annotated[Words, Field(min_length=1)] | None, Key.OF_THE_WEIGHTS] = None

    stochastic_rounding: bool = False
    floating_point_exceptions: bool = False
    half_partials: bool = False
    half_optimizer_state: bool = False
    memory_proportion: Annotated[tuple[Proportion, ...], BeforeValidator(_one_or_more)] | None = (
        None
    )
    serialize_matmuls: bool = False
    projection_slices: Count = 1
    shard_optimizer: bool = False
    outlining: bool = True
    fully_connected_pass: bool = True
    max_copy_merge_size: Count | None = None
    exchange_target: Literal["balanced", "cycles", "memory"] | None = None
    group_host_syncs: bool = False
    constant_weights: bool = True
    synthetic_fill: Literal["random_normal", "zeros"] = "random_normal"
    engine_cache: bool = False
    reports: bool = False
    cycle_count: bool = False

    split_layers: bool = False
    attention_slices: Count = 1
    feed_forward_slices: Count = 1
    embedding_slices: Count = 1
    batch_slices: Count = 1
    io_tiles: Index = 0
    shard_weights: bool = False

    @property
    def phases_per_layer(self) -> int:
        if self.attention_slices > 1:  # each half of the layer has a phase to add its slices up
            return self.attention_slices + self.feed_forward_slices + 2
        return 2 if self.split_layers else 1


SLICING_KEYS = ["split_layers", "attention_slices", "feed_forward_slices", "embedding_slices"]
PHASED_KEYS = [*SLICING_KEYS, "batch_slices", "io_tiles", "shard_weights"]
POPART_KEYS = [name for name in Ipu.model_fields if name not in HardwareSettings.model_fields]
