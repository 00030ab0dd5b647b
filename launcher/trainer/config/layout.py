"""Schemas of the groups that lay a run out on devices: `execution_mode` and `infeed`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from launcher.config.fields import Count, CountOrCounts, Fraction, Index, Key, Settings

BUCKETS_KEY = "execution_mode.length_buckets"

PipelineSchedule = Literal["interleaved", "grouped", "sequential"]
InfeedKind = Literal["per_host", "single_host", "per_core", "partitioned"]


class ModeSettings(Settings):
    kind: str
    recompute: bool = False
    """Keep only each layer's input, and redo the layer in the backward pass."""
    offload_optimizer: bool = False
    """Keep the optimizer state in host memory."""


class DataParallel(ModeSettings):
    tensor: Count = 1
    """Split each layer over this many devices, for a task that names its parameters' axes."""


class Replicated(DataParallel):
    kind: Literal["replicated"]
    length_buckets: Annotated[tuple[Count, ...], Key.TRAINING_ONLY] = ()
    """Such as [128, 192, 256]: cut each micro batch's padding down to one of these lengths. On a
    CPU the launcher chooses some, unless you set this."""


class Fsdp(DataParallel):
    kind: Literal["fsdp"]
    recompute: bool = True
    """false keeps the gathered weights and all activations for the backward pass."""


def _always_on(value: bool) -> bool:
    if not value:
        raise ValueError("phased always does this; leave it out, or use another execution_mode")
    return value


class Phased(ModeSettings):
    kind: Literal["phased"]
    recompute: Annotated[bool, AfterValidator(_always_on)] = True
    """Must stay true: a layer's weights leave the device between its two passes."""
    offload_optimizer: Annotated[bool, AfterValidator(_always_on)] = True
    """Must stay true."""


class Staged(ModeSettings):
    layers_per_stage: Annotated[CountOrCounts | None, Key.ALTERNATIVE] = None
    """One number, or a list such as [2, 4, 3]; null balances the layers."""
    stages: Annotated[Count | None, Key.ALTERNATIVE] = None
    """How many devices to balance the layers over; null follows from the hardware, and is 2 on a
    CPU."""
    first_layer_device: Index | None = None
    """The embeddings get the devices before it; null is 0, but on an IPU one for each, up to 2."""
    heads_return: bool | None = None
    """IPU: the heads go back to the embeddings' IPUs; null is true, except in inference with no
    ties."""


class Sharded(Staged):
    kind: Literal["sharded"]


class Pipeline(Staged):
    kind: Literal["pipeline"]
    schedule: PipelineSchedule = "interleaved"
    """interleaved, grouped (all forward passes first) or sequential (no overlap)."""
    recompute: bool = True
    """Keep only each layer's input, and redo the layer in the backward pass."""
    scale_learning_rate: Annotated[bool, Key.TRAINING_ONLY] = False
    """Give earlier stages a smaller rate."""
    learning_rate_offset: Annotated[Fraction, Key.TRAINING_ONLY] = 0.25
    """The factor on the rate at stage 0."""
    scale_momentum: Annotated[bool, Key.TRAINING_ONLY] = False
    """Give earlier stages more momentum and dampening; needs optimizer=sgd."""
    momentum_offset: Annotated[Fraction, Key.TRAINING_ONLY] = 0.1
    """The factor on 1 - momentum at stage 0."""
    dampening_offset: Annotated[Fraction | None, Key.TRAINING_ONLY] = None
    """The factor on 1 - dampening at stage 0; null is momentum_offset."""


class InfeedSettings(Settings):
    kind: Annotated[InfeedKind, Key.RESUMABLE]
    parallelism: Annotated[Count, Field(le=256), Key.RESUMABLE] = 1
    """Threads that build batches; their order stays the same."""
    prefetch: Annotated[Index, Key.RESUMABLE] = 2
    """Batches that each thread may work ahead; 0 builds each when it is needed."""
    skip_enqueue: Annotated[bool, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = False
    """Compile the step on shapes, feed nothing and end."""
    benchmark_only: Annotated[bool, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = False
    """Build the batches with no device, and report their rate."""
