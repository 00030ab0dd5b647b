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
    """One host drives all IPUs."""
    model_version: Literal["ipu1", "ipu2", "ipu21"] | None = None
    """Run on the IPU model in place of hardware: ipu1, ipu2 or ipu21."""
    python: Annotated[
        Annotated[Words, Field(min_length=1)] | None, Key.OF_THE_WEIGHTS | Key.PROGRAM
    ] = None
    """The Poplar SDK's Python, or a command that ends in it."""

    stochastic_rounding: bool = False
    """Keep the weights in float16 too, and round at random."""
    floating_point_exceptions: bool = False
    """Stop at the first overflow or NaN."""
    half_partials: bool = False
    """Add up products in float16."""
    half_optimizer_state: bool = False
    """Keep the first moment in float16."""
    memory_proportion: Annotated[tuple[Proportion, ...], BeforeValidator(_one_or_more)] | None = (
        None
    )
    """The share of memory for a product's temporaries: one number, or one per IPU."""
    serialize_matmuls: bool = False
    """Do the layers' wide products as several square ones."""
    projection_slices: Count = 1
    """Pieces of a product with a tied table."""
    shard_optimizer: bool = False
    """Spread the optimizer state over the replicas."""
    outlining: bool = True
    """Share the code of repeated pieces of the graph."""
    fully_connected_pass: bool = True
    """Let the compiler plan a product with its backward pass in mind."""
    max_copy_merge_size: Count | None = None
    """Bytes up to which host copies are merged; null is the compiler's choice."""
    exchange_target: Literal["balanced", "cycles", "memory"] | None = None
    """What exchanges are tuned for: balanced, cycles or memory."""
    group_host_syncs: bool = False
    """Do all of a step's host transfers together."""
    constant_weights: bool = True
    """Inference: compile the weights in."""
    synthetic_fill: Literal["random_normal", "zeros"] = "random_normal"
    """What task.data=synthetic fills the inputs with: random_normal or zeros."""
    engine_cache: bool = False
    """Keep compiled programs in cache_dir."""
    reports: bool = False
    """Write the graph and execution reports into the run's reports/."""
    cycle_count: bool = False
    """Count the cycles of each call."""

    split_layers: bool = False
    """phased: attention and feed-forward each get a phase."""
    attention_slices: Count = 1
    """phased: pieces of attention, each with a phase."""
    feed_forward_slices: Count = 1
    """phased: pieces of feed-forward; it goes with attention_slices."""
    embedding_slices: Count = 1
    """phased: pieces of the word table."""
    batch_slices: Count = 1
    """phased: pieces of a micro batch."""
    io_tiles: Index = 0
    """phased: tiles per IPU that only move data."""
    shard_weights: bool = False
    """phased: spread the weights over the replicas."""

    @property
    def phases_per_layer(self) -> int:
        if self.attention_slices > 1:  # each half of the layer has a phase to add its slices up
            return self.attention_slices + self.feed_forward_slices + 2
        return 2 if self.split_layers else 1


SLICING_KEYS = ["split_layers", "attention_slices", "feed_forward_slices", "embedding_slices"]
PHASED_KEYS = [*SLICING_KEYS, "batch_slices", "io_tiles", "shard_weights"]
POPART_KEYS = [name for name in Ipu.model_fields if name not in HardwareSettings.model_fields]
