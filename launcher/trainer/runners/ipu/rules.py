"""The checks of a config and a layout for IPUs."""

from collections.abc import Iterator

from launcher.config.fields import invalid, unused, unused_without
from launcher.config.values import lookup
from launcher.errors import Problem
from launcher.trainer.config.layout import Pipeline
from launcher.trainer.config.optimizer import OwnOptimizer, Sgd
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.config.sections import BatchSettings
from launcher.trainer.debug.checks import collection_key
from launcher.trainer.debug.collections import ALWAYS_WHOLE, Collection, plan_collections
from launcher.trainer.plan.batch import DEFAULT_MICRO, BatchPlan, divisors
from launcher.trainer.plan.placement import Placement
from launcher.trainer.runners.ipu.settings import PHASED_KEYS, SLICING_KEYS, Ipu

MIN_IO_TILES = 32
GRADIENT_RULES = ("vanishing_gradient", "update_ratio", "all_zero", "unchanged")
UNREADABLE_COLLECTIONS = ("gradients", "inputs", "layers", "outputs")
READABLE = "an IPU gives only losses, weights and optimizer state"
# The keys that cut a piece of the model into slices, and the task's name for that piece.
SLICED_PIECES = {
    "embedding_slices": "table",
    "projection_slices": "table",
    "attention_slices": "attention",
    "feed_forward_slices": "feed_forward",
}


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def pipeline_depth(placement: Placement, is_training: bool) -> int:
    """The micro batches that fill a pipeline. Its last forward stage is the first backward one."""
    return 2 * placement.stages - 1 if is_training else placement.stages


def filling_the_pipeline(settings: BatchSettings, depth: int) -> BatchSettings:
    """Decides the factors that were left open, so that a step has that many micro batches."""
    if settings.accumulation or settings.device_iterations >= depth:
        return settings
    if settings.global_size is None:
        return settings.model_copy(update={"accumulation": depth})
    rows = max(settings.global_size // (settings.replicas or 1), 1)
    fitting = [x for x in divisors(rows) if x <= min(DEFAULT_MICRO, rows // depth)]
    return settings.model_copy(update={"micro": settings.micro or max(fitting, default=None)})


def memory_proportions(ipu: Ipu, placement: Placement) -> dict[int, float]:
    """`hardware.memory_proportion` by IPU. A list covers all, or those that hold layers."""
    given, devices = ipu.memory_proportion or (), list(range(placement.devices))
    if len(given) == 1:
        return dict.fromkeys(devices, given[0])
    if len(given) != len(devices):
        devices = sorted({location.device for location in placement.layers})
    return dict(zip(devices, given, strict=True)) if len(given) == len(devices) else {}


def check_ipu(ipu: Ipu, config: TrainerConfig) -> Iterator[str]:
    yield from _unsupported(ipu, config)
    yield from _unused_keys(ipu, config)
    if config.execution_mode.kind == "phased":
        yield from _phases(ipu, config)
    else:
        yield from unused(ipu, "hardware", PHASED_KEYS, "without execution_mode=phased")
    yield from _slice_counts(ipu, config)
    if not ipu.simulate:
        yield from _debugger(config)


def _slice_counts(ipu: Ipu, config: TrainerConfig) -> Iterator[str]:
    values, offered = config.to_values(), config.task.sliceable
    for name, piece in SLICED_PIECES.items():
        key = offered.get(piece)
        if key and isinstance(whole := lookup(values, key), int) and whole % getattr(ipu, name):
            yield invalid(
                f"hardware.{name}",
                getattr(ipu, name),
                f"does not divide {key}={whole}; change one of the two",
            )


def _unsupported(ipu: Ipu, config: TrainerConfig) -> Iterator[str]:
    mode, is_training = config.execution_mode, not config.inference.enabled
    if config.precision == "bfloat16":
        yield invalid("precision", "bfloat16", "an IPU has no such type; use float16 or float32")
    if mode.kind == "fsdp":
        yield invalid(
            "execution_mode",
            "fsdp",
            "PopART has no such mode; use hardware.shard_optimizer=true, or execution_mode=phased "
            "with hardware.shard_weights=true",
        )
    if isinstance(mode, Pipeline) and mode.differs_from_default("schedule"):
        yield invalid(
            "execution_mode.schedule", mode.schedule, "PopART has only its own; leave it out"
        )
    if buckets := getattr(mode, "length_buckets", ()):
        yield invalid(
            "execution_mode.length_buckets", buckets, "an IPU's graph has one length; leave it out"
        )
    if ipu.assignment:
        yield Problem(
            "hardware.assignment: PopART chooses the IPUs itself; leave it out",
            "hardware.assignment",
        )
    if is_training and isinstance(config.optimizer, OwnOptimizer):
        yield invalid(
            "optimizer._target_",
            config.optimizer.target,
            "PopART runs only its own; use optimizer=sgd, adam, adamw or lamb",
        )
    if is_training and config.ema.decay is not None:
        yield invalid("ema.decay", config.ema.decay, "PopART keeps no such average; leave it out")
    for name in ("param_dtypes", "compute_dtypes"):
        if "bfloat16" in (types := getattr(config.task, name)).values():
            yield invalid(f"task.{name}", types, "an IPU has no bfloat16; use float16")
    if is_training and config.schedule.loss_scale.dynamic:
        yield invalid(
            "schedule.loss_scale.dynamic",
            True,
            "PopART cannot skip a step that overflows; give schedule.loss_scale a value or a table",
        )


def _unused_keys(ipu: Ipu, config: TrainerConfig) -> Iterator[str]:
    if config.precision == "float32":
        names = ["stochastic_rounding", "half_partials"]
        yield from unused(ipu, "hardware", names, "with precision=float32")
    if not (config.task.parts and config.task.parts.ties):
        yield from unused_without(ipu, "hardware", ["projection_slices"], "task.parts.ties")
    elif ipu.embedding_slices > 1:
        yield from unused(ipu, "hardware", ["projection_slices"], "with hardware.embedding_slices")
    if not config.task.parts:
        yield from unused_without(ipu, "hardware", ["serialize_matmuls"], "task.parts")
    if isinstance(config.optimizer, Sgd) and not config.optimizer.momentum:
        names = ["half_optimizer_state", "shard_optimizer"]
        yield from unused(ipu, "hardware", names, "with optimizer.momentum=0, which has no state")
    if config.task.data != "synthetic":
        yield from unused_without(ipu, "hardware", ["synthetic_fill"], "task.data=synthetic")
    if not (config.inference.enabled or config.validation):
        yield from unused_without(ipu, "hardware", ["constant_weights"], "inference.enabled=true")


def _phases(ipu: Ipu, config: TrainerConfig) -> Iterator[str]:
    if not config.task.sliceable:
        yield from unused(ipu, "hardware", SLICING_KEYS, "with a task that offers no slices")
    elif "table" not in config.task.sliceable:
        reason = "while the word table is on the host"
        yield from unused(ipu, "hardware", ["embedding_slices"], reason)
    if ipu.attention_slices == 1:
        needed = "hardware.attention_slices"
        yield from unused_without(ipu, "hardware", ["feed_forward_slices"], needed)
    elif ipu.feed_forward_slices == 1:
        yield invalid(
            "hardware.attention_slices",
            ipu.attention_slices,
            "needs hardware.feed_forward_slices too; set that to 2 or more",
            "hardware.feed_forward_slices",
        )
    if ipu.io_tiles and (ipu.io_tiles % 2 or ipu.io_tiles < MIN_IO_TILES):
        yield invalid(
            "hardware.io_tiles", ipu.io_tiles, f"use 0, or an even {MIN_IO_TILES} or more"
        )


def check_ipu_layout(
    ipu: Ipu, config: TrainerConfig, placement: Placement, batch: BatchPlan
) -> Iterator[str]:
    if (whole := next_power_of_two(batch.replicas)) != batch.replicas:
        yield invalid(
            "batch.replicas",
            batch.replicas,
            "IPUs come in powers of two, which the replicas have to share evenly; use "
            f"{whole // 2} or {whole}",
        )
    if batch.replicas == 1:
        yield from unused(ipu, "hardware", ["shard_optimizer"], "with one replica")
    if batch.micro % ipu.batch_slices:
        yield invalid(
            "hardware.batch_slices",
            ipu.batch_slices,
            f"does not divide batch.micro={batch.micro}; change one of the two",
            "batch.micro",
        )
    if ipu.memory_proportion and not memory_proportions(ipu, placement):
        yield invalid(
            "hardware.memory_proportion",
            ipu.memory_proportion,
            f"a replica has {placement.devices} IPUs; give one number, or one for each",
        )
    if config.execution_mode.kind == "pipeline":
        yield from _stages(config, placement)
        yield from _depth(config, placement, batch)


def _stages(config: TrainerConfig, placement: Placement) -> Iterator[str]:
    locations = {*placement.parts.values(), *placement.layers}
    if placement.devices == 1:
        yield invalid(
            "execution_mode",
            "pipeline",
            "PopART needs two IPUs for one, and this has 1; raise execution_mode.stages, or use "
            "execution_mode=replicated",
        )
    if empty := set(range(placement.stages)) - {location.stage for location in locations}:
        yield Problem(
            f"execution_mode: stage {min(empty)} holds nothing, and PopART allows no gap; lower "
            "execution_mode.first_layer_device, or have no 0 in execution_mode.layers_per_stage",
            "execution_mode",
        )
    elif len(locations) > placement.stages:
        yield Problem(
            "task.parts.ties: their weights are on different IPUs, and the last stage can be on "
            "only one; set execution_mode.first_layer_device=1",
            "task.parts.ties",
        )


def _depth(config: TrainerConfig, placement: Placement, batch: BatchPlan) -> Iterator[str]:
    is_training = not config.inference.enabled
    needed = pipeline_depth(placement, is_training)
    subject = f"batch.accumulation={batch.accumulation}"
    if not is_training:
        depth = batch.accumulation * batch.device_iterations
        if depth < needed and not config.inference.low_latency:
            yield Problem(
                f"{subject}: with batch.device_iterations={batch.device_iterations}, a call has "
                f"{depth} micro batches for {needed} stages; raise either to {needed}",
                "batch.accumulation",
                "batch.device_iterations",
            )
    elif (batch.accumulation if batch.accumulation > 1 else batch.device_iterations) < needed:
        yield Problem(
            f"{subject}: the {placement.stages} stages, forward and backward, need {needed} micro "
            f"batches in flight; raise it to {needed} or more, or leave it at 1 with "
            f"batch.device_iterations={needed} or more",
            "batch.accumulation",
            "batch.device_iterations",
        )
    elif batch.accumulation == 1 and config.optimizer.clip_norm:
        yield invalid(
            "optimizer.clip_norm",
            config.optimizer.clip_norm,
            f"with {subject} each stage updates before the norm is known; write null, or raise "
            f"the accumulation to {needed}",
        )


def _debugger(config: TrainerConfig) -> Iterator[str]:
    debug, way_out = config.debug, "use debug=health_ipu or hardware.simulate=true"
    asked = [f"debug.rules.{name}" for name in GRADIENT_RULES if name in debug.rules.active()]
    asked += [
        collection_key(debug, name)
        for name in UNREADABLE_COLLECTIONS
        if debug.collections.get(name)
    ]
    asked += ["debug.hook.save_all"] * debug.hook.save_all
    asked += ["debug.hook.include_workers"] * (debug.hook.include_workers == "all")
    if asked:
        yield Problem(f"{', '.join(asked)}: {READABLE}; {way_out}", "debug")
    if debug.float_checks:
        yield invalid(
            "debug.float_checks", True, "an IPU has its own; use hardware.floating_point_exceptions"
        )
    if config.profile.steps or config.profile.memory:
        yield Problem(
            "profile: is for JAX's devices; on an IPU use hardware.reports=true", "profile"
        )
    if (size := config.batch.device_iterations) > 1 and not config.inference.enabled:
        yield from _debug_steps(config, size)


def _debug_steps(config: TrainerConfig, size: int) -> Iterator[str]:
    """Debugging may not cut a call short: an IPU holds its rate for a call, so runs differ."""
    debug = config.debug
    of_state = [each for each in plan_collections(debug) if _needs_state(each)]
    steps = [each.steps["TRAIN"] for each in of_state]
    numbers = [number for each in steps for number in (each.interval, *each.listed)]
    numbers += [debug.every_steps] * bool(debug.rules.non_finite.action)
    if not numbers:
        return
    cadences = config.eval, config.checkpoint
    numbers += [each.every_steps or 0 for each in cadences]
    if any(number % size for number in numbers) or any(each.every_epochs for each in cadences):
        yield invalid(
            "batch.device_iterations",
            size,
            "an IPU shows its weights only between calls; make debug's intervals and steps, "
            f"eval.every_steps and checkpoint.every_steps multiples of {size}, and use no "
            "every_epochs",
        )


def _needs_state(collection: Collection) -> bool:
    is_known_on_host = collection.name in (*ALWAYS_WHOLE, "all", "default")
    return bool(collection.patterns) or not is_known_on_host
