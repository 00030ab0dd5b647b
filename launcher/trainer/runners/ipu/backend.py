"""How a run on IPUs is planned, and the notes on where it differs from a run elsewhere."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.config.fields import invalid
from launcher.config.task import Parts
from launcher.errors import InputError
from launcher.trainer.config.layout import Pipeline, Staged
from launcher.trainer.config.schedule import LossScaleSettings
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.config.sections import BatchSettings
from launcher.trainer.plan.backend import Backend
from launcher.trainer.plan.batch import BatchPlan
from launcher.trainer.plan.placement import Location, Placement, place_in_phases
from launcher.trainer.plan.schedules import estimated_length, learning_rate_curve, loss_scale_curve
from launcher.trainer.runners.ipu.rules import (
    check_ipu,
    check_ipu_layout,
    filling_the_pipeline,
    next_power_of_two,
    pipeline_depth,
)
from launcher.trainer.runners.ipu.settings import PHASED_KEYS, POPART_KEYS, Ipu

if TYPE_CHECKING:
    from launcher.trainer.plan.layout import Layout
    from launcher.trainer.plan.run_plan import Program

# One IPU for the word table, and one for the other embeddings and the heads.
FIRST_LAYER_IPU = 2
PING_PONG_IPUS = 2
POD_SIZES = (4, 16, 64, 128, 256)
# PopART cannot skip a step that overflows, so the scale stays well below a dynamic one's start.
HALF_PRECISION_LOSS_SCALE = 128.0
SIMULATED_KEYS = ("stochastic_rounding",)


@dataclass(frozen=True)
class IpuBackend(Backend):
    """PopART's rules. A simulation is laid out by them too, and then XLA runs it."""

    ipu: Ipu

    fills_with_replicas = False
    phased_keys = PHASED_KEYS

    @property
    def runtime(self) -> str:
        return "xla" if self.ipu.simulate else "popart"

    @property
    def stochastic_rounding(self) -> bool:
        return self.ipu.stochastic_rounding

    def check(self, config: TrainerConfig) -> Iterator[str]:
        return check_ipu(self.ipu, config)

    def check_layout(
        self, config: TrainerConfig, placement: Placement, batch: BatchPlan
    ) -> Iterator[str]:
        if not self.ipu.simulate:  # a simulation gets these as notes
            yield from check_ipu_layout(self.ipu, config, placement, batch)

    def notes(self, config: TrainerConfig, layout: "Layout") -> Iterator[str]:
        return _notes(self.ipu, config, layout)

    def loss_scale(self, config: TrainerConfig) -> LossScaleSettings:
        settings = config.schedule.loss_scale
        if config.precision != "float16" or settings.value is not None or settings.table:
            return super().loss_scale(config)
        return settings.model_copy(update={"dynamic": False, "value": HALF_PRECISION_LOSS_SCALE})

    def batch_settings(
        self, config: TrainerConfig, settings: BatchSettings, placement: Placement
    ) -> BatchSettings:
        if not isinstance(config.execution_mode, Pipeline):
            return settings
        depth = pipeline_depth(placement, is_training=not config.inference.enabled)
        return filling_the_pipeline(settings, depth)

    def first_layer_device(self, parts: Parts) -> int:
        return min(FIRST_LAYER_IPU, len(parts.before))

    def place_parts(
        self, config: TrainerConfig, parts: Parts, first_layer_device: int, devices: int
    ) -> dict[str, Location]:
        assert isinstance(config.execution_mode, Staged)
        heads_return = config.execution_mode.heads_return
        if parts.ties and heads_return is False:
            reason = "a tied weight can be read on only one IPU, so its head has to return there"
            raise InputError(
                invalid("execution_mode.heads_return", False, f"{reason}; leave it out")
            )
        if heads_return is None:  # without gradients and optimizer state, the last IPU has room
            heads_return = bool(parts.ties) or not config.inference.enabled
        locations = super().place_parts(config, parts, first_layer_device, devices)
        beside_layers = max(first_layer_device - 1, 0)
        locations |= dict.fromkeys(parts.before[1:], Location(beside_layers, beside_layers))
        if heads_return:
            locations |= _returning_heads(parts, locations, first_layer_device, devices)
        return locations

    def place_in_phases(self, parts: Parts, num_layers: int) -> Placement:
        slicing = self.ipu.phases_per_layer, self.ipu.embedding_slices
        placement = place_in_phases(parts, num_layers, PING_PONG_IPUS, *slicing)
        for name, owner in parts.ties.items():
            if placement.parts[name].device != placement.parts[owner].device:
                reason = (
                    f"puts {name} and {owner}, whose weights it reads, on different IPUs; use "
                    f"{num_layers + 1} layers, or another execution_mode"
                )
                raise InputError(invalid("task.model.num_layers", num_layers, reason))
        return placement

    def round_devices(self, count: int) -> int:
        return next_power_of_two(count)

    def devices_requested(self, needed: int, available: int) -> int:
        return self.round_devices(needed)

    def more_devices(self, needed: int) -> str:
        return f"{self.round_devices(needed)} IPUs"

    def sized_hardware(self, devices: int) -> Ipu | None:
        """The smallest pod, for real IPUs whose number is left open, as a preset leaves it."""
        if self.ipu.devices_per_host or self.ipu.model_version:
            return None
        size = next((pod for pod in POD_SIZES if pod >= devices), POD_SIZES[-1])
        return self.ipu.model_copy(update={"devices_per_host": size})


def ipu_of(program: "Program") -> Ipu:
    """The hardware settings of a program that was planned for IPUs."""
    backend = program.layout.machine.backend
    assert isinstance(backend, IpuBackend)
    return backend.ipu


def _returning_heads(
    parts: Parts, before: Mapping[str, Location], first_device: int, first_stage: int
) -> dict[str, Location]:
    """The heads' places on the embeddings' IPUs, which have memory to spare, as Graphcore does.

    A weight can be read on only one IPU, so a tied part goes to the IPU of the weight's owner.
    """
    final = {name: before[owner].device for name, owner in parts.ties.items()}
    final = final or {parts.after[-1]: 0}
    others = [name for name in parts.after if name not in final]
    final_stage = first_stage + (bool(others) and first_device != 1)
    return {
        name: Location(final[name], final_stage)
        if name in final
        else Location(max(first_device - 1, 0), first_stage)
        for name in parts.after
    }


def _notes(ipu: Ipu, config: TrainerConfig, layout: "Layout") -> Iterator[str]:
    if ipu.simulate:
        names = [x for x in POPART_KEYS if ipu.differs_from_default(x) and x not in SIMULATED_KEYS]
        if names:
            keys = ", ".join(f"hardware.{name}" for name in names)
            yield f"for PopART alone, and not applied in a simulation: {keys}"
        for problem in check_ipu_layout(ipu, config, layout.placement, layout.batch):
            yield f"only a simulation can run this: {problem}"
    elif config.task.data == "synthetic":
        yield "with synthetic data PopART sends nothing back, so all losses read 0"
    if ipu.shard_weights and layout.batch.replicas == 1:  # as in one of Graphcore's own presets
        yield "hardware.shard_weights: saves no memory with one replica"
    if config.inference.enabled:
        return
    yield "an IPU draws its own dropout masks, so its losses differ from a simulation's"
    if layout.mode == "pipeline" and layout.batch.accumulation == 1:
        yield "an IPU pipeline without accumulation uses stale weights; a simulation does not"
    if (
        max(ipu.attention_slices, ipu.embedding_slices) > 1
        and getattr(config.optimizer, "kind", "") == "lamb"
    ):
        yield "on an IPU, LAMB takes its norms over each slice of a weight; a simulation does not"
    if (iterations := layout.batch.device_iterations) > 1:
        yield from _inside_calls(config, iterations)
        yield from _short_calls(config, iterations)


def _inside_calls(config: TrainerConfig, iterations: int) -> Iterator[str]:
    length, schedule = estimated_length(config), config.schedule
    schedules = {
        "learning rate": learning_rate_curve(schedule, length),
        "loss scale": loss_scale_curve(schedule.loss_scale, length),
    }
    # A curve changes at its table's keys, or else soon after the start or before the end.
    keys = [*(getattr(schedule, "table", None) or ()), *(schedule.loss_scale.table or ())]
    likely = {1, length.steps - 2, length.steps - 1, getattr(schedule, "decay_steps", None) or 1}
    likely |= {*keys, *(key * length.steps_per_epoch for key in keys)}
    steps = [step for step in likely if 0 < step < length.steps and step % iterations]
    for name, curve in schedules.items():
        if any(curve(step) != curve(step - step % iterations) for step in steps):
            yield (
                f"the {name} changes inside a call, and an IPU keeps a call's first value for its "
                f"{iterations} steps; a simulation follows the schedule"
            )


def _short_calls(config: TrainerConfig, iterations: int) -> Iterator[str]:
    periods = {
        "train.steps": config.train.steps,
        "eval.every_steps": config.eval.every_steps,
        "checkpoint.every_steps": config.checkpoint.every_steps,
    }
    if uneven := [key for key, steps in periods.items() if steps and steps % iterations]:
        yield (
            f"{', '.join(uneven)}: no multiple of batch.device_iterations, so PopART compiles a "
            "second graph for the steps that are left over"
        )
