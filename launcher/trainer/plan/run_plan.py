"""The frozen plan of one run."""

import dataclasses
import functools
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.fields import listed
from launcher.config.hardware import Resources
from launcher.config.inputs import is_path_key
from launcher.config.task import TaskSettings
from launcher.experiment.fingerprints import WEIGHTS
from launcher.experiment.run_inputs import names_an_output
from launcher.experiment.spec import RunInputs, RunSpec
from launcher.trainer.config.schedule import LossScaleSettings
from launcher.trainer.config.schema import Precision, TrainerConfig
from launcher.trainer.debug.checks import notes_on_debug
from launcher.trainer.plan.layout import Layout
from launcher.trainer.plan.notes import notes_on
from launcher.trainer.plan.optimizer import UpdateRule
from launcher.trainer.plan.schedules import (
    Length,
    Schedules,
    learning_rate_curve,
    loss_scale_curve,
    sketched_length,
)
from launcher.trainer.plan.stage_scaling import StageValues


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
        """Equal for runs that can share a compile."""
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
        """JAX settles its devices once in a process, the virtual ones too."""
        return super().worker_key, self.layout.machine.devices_per_host

    @property
    def program_key(self) -> str:
        return self.program.key

    @property
    def check_key(self) -> Hashable:
        """Runs that differ only in numbers such as rates and seeds share a check."""
        config, hyper = self.config, self.hyperparameters
        patterns = tuple(hyper.rate_factors), hyper.no_decay
        evaluation = config.eval, config.checkpoint.keep_best
        span = config.schedule.start_epoch, config.train.drop_remainder, repr(config.validation)
        saved = repr(config.debug.collections), config.debug.hook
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
        own = *notes_on(self.config, self.layout), *notes_on_debug(self.config.debug)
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

    def curves(self, length: Length) -> Schedules:
        return Schedules(
            length,
            learning_rate_curve(self.config.schedule, length),
            loss_scale_curve(self.loss_scale, length),
            self.program.dynamic_loss_scale,
        )

    def _own_json(self) -> dict[str, Any]:
        layout, machine, placement = self.layout, self.layout.machine, self.layout.placement
        first_rate = learning_rate_curve(self.config.schedule, sketched_length(self.config))(0)
        return {
            "devices_needed": machine.devices_needed,
            "devices_requested": machine.devices_requested,
            "assignment": machine.assignment,
            "global_batch": layout.batch.global_size,
            "batch": vars(layout.batch),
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
