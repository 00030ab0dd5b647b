"""The frozen plan of one run."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.remarks import PlanNotes
from launcher.config.schema import Config, Precision
from launcher.config.task import ScriptSettings, TaskSettings
from launcher.trainer.config.hardware import Ipu
from launcher.trainer.config.schedule import LossScaleSettings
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

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Program:
    """All that decides what is compiled."""

    task: TaskSettings
    precision: Precision
    layout: Layout
    update_rule: UpdateRule | None  # None in inference
    dynamic_loss_scale: bool
    ipu: Ipu | None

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
class RunPlan:
    config: Config
    program: Program
    hyperparameters: Hyperparameters
    loss_scale: LossScaleSettings
    remarks: PlanNotes
    validation: "RunPlan | None" = None

    @property
    def notes(self) -> list[str]:
        own = *notes_on(self.config, self.layout), *notes_on_debug(self.config.debug)
        return [*self.remarks.notes, *own]

    @property
    def is_inference(self) -> bool:
        return self.config.inference.enabled

    @property
    def layout(self) -> Layout:
        return self.program.layout

    @property
    def is_script(self) -> bool:
        return isinstance(self.config.task, ScriptSettings)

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

    def to_json(self) -> dict[str, Any]:
        layout, machine, placement = self.layout, self.layout.machine, self.layout.placement
        first_rate = learning_rate_curve(self.config.schedule, sketched_length(self.config))(0)
        return {
            "format_version": FORMAT_VERSION,
            "devices_needed": machine.devices_needed,
            "devices_requested": machine.devices_requested,
            "hosts": machine.hosts,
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
            "notes": self.notes,
            "warnings": self.remarks.warnings,
            "missing_files": self.remarks.missing_files,
            "config": self.config.to_values(),
        }
