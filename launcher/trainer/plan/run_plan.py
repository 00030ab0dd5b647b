"""The frozen plan of one run, and the notes that a user should read about it."""

import dataclasses
import functools
import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.fields import Key, listed
from launcher.config.hardware import Resources
from launcher.config.inputs import is_path_key
from launcher.config.schema import keys_with
from launcher.config.task import TaskSettings
from launcher.config.values import lookup
from launcher.experiment.fingerprints import WEIGHTS
from launcher.experiment.run_inputs import names_an_output
from launcher.experiment.spec import RunInputs, RunSpec
from launcher.trainer.backends import backend_of
from launcher.trainer.config.layout import Pipeline
from launcher.trainer.config.schedule import LossScaleSettings, Piecewise
from launcher.trainer.config.schema import Precision, TrainerConfig
from launcher.trainer.debug.checks import notes_on_debug
from launcher.trainer.plan.layout import Layout
from launcher.trainer.plan.optimizer import StageValues, UpdateRule
from launcher.trainer.plan.schedules import (
    Length,
    Schedules,
    estimated_length,
    learning_rate_curve,
    loss_scale_curve,
)


@dataclass(frozen=True)
class Program:
    """All that decides what is compiled."""

    task: TaskSettings
    precision: Precision
    layout: Layout
    update_rule: UpdateRule | None  # None in inference
    dynamic_loss_scale: bool

    @functools.cached_property
    def key(self) -> str:
        """A digest that is equal for runs that can share a compile."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Hyperparameters:
    """What reaches the device as arguments, beside each step's rate and loss scale."""

    seed: int
    stages: Sequence[StageValues]
    clip_norm: float | None
    mean_reduction: bool
    rate_factors: Mapping[str, float]
    no_decay: Sequence[str] | None
    growth_interval: int


@dataclass(frozen=True)
class RunPlan(RunSpec):
    """The trainer's `RunSpec`."""

    app = "trainer"
    has_step_checkpoints = True

    config: TrainerConfig
    program: Program
    hyperparameters: Hyperparameters
    loss_scale: LossScaleSettings
    validation: "RunPlan | None" = None

    @property
    def resources(self) -> Resources:
        return self.layout.machine.resources

    @property
    def worker_key(self) -> Hashable:
        """Runs share a worker only with equal device counts, which JAX fixes once per process."""
        return super().worker_key, self.layout.machine.devices_per_host

    @property
    def program_key(self) -> str:
        return self.program.key

    @property
    def check_key(self) -> Hashable:
        """Equal for runs that share a check: they differ only in rates or seeds, say."""
        config, hyper = self.config, self.hyperparameters
        patterns = tuple(hyper.rate_factors), hyper.no_decay
        evaluation = config.eval, config.checkpoint.keep_best
        train = config.train.model_copy(update={"steps": None, "epochs": bool(config.train.epochs)})
        span = config.schedule.start_epoch, repr(train), repr(config.validation)
        saved = repr(config.debug.collections), config.debug.hook, config.debug.eager
        return self.program.key, patterns, evaluation, span, saved

    def inputs(self, working_dir: str) -> RunInputs:
        inputs, task = RunInputs(), self.config.task
        for key, value in [
            *task.arguments.items(),
            *self.config.validation.get("task", {}).items(),
        ]:
            if is_path_key(key) and isinstance(paths := listed(value), list | tuple):
                is_output = key.endswith("_dir") and names_an_output(key, is_folder=True)
                (inputs.outputs if is_output else inputs.data).extend(map(str, paths))
        if task.init_from:
            inputs.data.append(WEIGHTS + task.init_from)
        return inputs

    def summary(self) -> dict[str, str]:
        devices, size = self.layout.machine.devices_needed, self.layout.batch.global_size
        return {"devices": str(devices), "global batch": str(size)}

    @property
    def notes(self) -> list[str]:
        own = *_notes(self.config, self.layout), *notes_on_debug(self.config.debug)
        return [*self.context.notes, *own]

    @property
    def is_inference(self) -> bool:
        return self.config.inference.enabled

    @property
    def layout(self) -> Layout:
        return self.program.layout

    def with_layout(self, **changes: Any) -> "RunPlan":
        layout = dataclasses.replace(self.layout, **changes)
        return dataclasses.replace(self, program=dataclasses.replace(self.program, layout=layout))

    def schedules(self, length: Length) -> Schedules:
        return Schedules(
            length,
            learning_rate_curve(self.config.schedule, length),
            loss_scale_curve(self.loss_scale, length),
            self.program.dynamic_loss_scale,
        )

    def _own_json(self) -> dict[str, Any]:
        layout, machine, placement = self.layout, self.layout.machine, self.layout.placement
        first_rate = learning_rate_curve(self.config.schedule, estimated_length(self.config))(0)
        return {
            "devices_needed": machine.devices_needed,
            "devices_requested": machine.devices_requested,
            "assignment": machine.assignment,
            "tensor": layout.tensor,
            "global_batch": layout.batch.global_size,
            "batch": {name: x for name, x in vars(layout.batch).items() if x is not None},
            "layer_devices": [location.device for location in placement.layers],
            "layer_stages": [location.stage for location in placement.layers],
            "layer_phases": [location.phase for location in placement.layers],
            "parts": {name: vars(location) for name, location in placement.parts.items()},
            "idle_share": layout.idle_share,
            "stages": {
                str(number): {
                    "learning_rate": first_rate * stage.rate_factor,
                    "rate_factor": stage.rate_factor,
                    "momentum": stage.coefficients.get("momentum"),
                    "dampening": stage.coefficients.get("dampening"),
                }
                for number, stage in enumerate(self.hyperparameters.stages)
            },
            "infeed": {
                "enqueues": [vars(each) for each in layout.infeed.enqueues],
                "eval_enqueues": [vars(each) for each in layout.evaluation_infeed.enqueues],
            },
            "validation": self.validation and self.validation.to_json(),
        }


def _notes(config: TrainerConfig, layout: Layout) -> Iterator[str]:
    yield from _data_notes(config)
    yield from _hardware_notes(layout, config.inference.enabled)
    yield from backend_of(config.hardware).notes(config, layout)
    yield from (
        _inference_notes(config, layout) if config.inference.enabled else _training_notes(config)
    )


def _inference_notes(config: TrainerConfig, layout: Layout) -> Iterator[str]:
    if not config.task.init_from:
        yield "inference on random weights; name trained ones in task.init_from"
    values = config.model_dump(exclude_defaults=True)
    left_out = [key for key in keys_with(Key.TRAINING_ONLY) if _is_set(lookup(values, key))]
    if left_out:
        yield f"inference trains nothing, and does not read the keys of {', '.join(left_out)}"
    if (
        config.inference.low_latency
        and layout.batch.accumulation * layout.batch.device_iterations > 1
    ):
        yield "inference.low_latency hands over one micro batch per call, whatever batch says"


def _is_set(value: object) -> bool:
    return bool(value.keys() - {"kind"}) if isinstance(value, dict) else value is not None


def _training_notes(config: TrainerConfig) -> Iterator[str]:
    if start := config.schedule.start_epoch:
        yield f"the run starts at epoch {start}, with that epoch's data and rates"
    schedule, mode = config.schedule, config.execution_mode
    table = schedule.table if isinstance(schedule, Piecewise) else None
    is_overruled = (table or {}).get(0) not in (None, schedule.learning_rate)
    if is_overruled and schedule.differs_from_default("learning_rate"):
        yield "schedule.table has a key 0, which takes the place of schedule.learning_rate"
    if config.train.steps and (schedule.warmup_steps or 0) >= config.train.steps:
        yield f"the run ends before its {schedule.warmup_steps:,} steps of warm-up do"
    if isinstance(mode, Pipeline) and (mode.scale_learning_rate or mode.scale_momentum):
        yield "per-stage scaling is on, so the losses depend on the stages"


def _data_notes(config: TrainerConfig) -> Iterator[str]:
    task = config.task
    if task.data != "files":
        yield f"{task.data} data: the losses mean nothing"
    elif task.lacks_files:
        key = "task.eval_files" if config.inference.enabled else "task.train_files"
        yield f"generated data: the losses mean nothing; name yours in {key}"
    else:
        yield from task.data_notes(config.inference.enabled)


def _hardware_notes(layout: Layout, is_inference: bool) -> Iterator[str]:
    machine, batch = layout.machine, layout.batch
    if machine.is_simulated:
        yield f"simulated: this {machine.kind.upper()} plan runs on virtual CPU devices"
    if machine.kind != "cpu" and machine.devices_needed < machine.devices_requested:
        yield f"only {machine.devices_needed} of the {machine.devices_requested} devices are in use"
    if machine.platform == "gpu" and not machine.is_deterministic:
        yield (
            "hardware.deterministic=false: the last bits differ from run to run, so neither a "
            "repeat nor a resume is bit-identical, and layouts may drift apart"
        )
    if layout.mode == "fsdp" and batch.replicas == 1 and not is_inference:
        yield "fsdp with one replica shards nothing; raise batch.replicas"
