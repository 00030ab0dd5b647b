"""The frozen plan of one run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config import layout
from launcher.config.schedule import LossScaleSettings, OwnSchedule, Piecewise
from launcher.config.schema import Config, Precision
from launcher.config.task import BertPretrainingSettings, TaskSettings
from launcher.errors import refuse
from launcher.plan.batch import BatchPlan, plan_batch
from launcher.plan.checks import check_config, check_loss_scale
from launcher.plan.optimizer import UpdateRule, coefficients, update_rule
from launcher.plan.schedules import (
    Curves,
    Length,
    learning_rate_curve,
    loss_scale_curve,
    sketched_length,
)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Program:
    """All that decides what is compiled."""

    task: TaskSettings
    precision: Precision
    batch: BatchPlan
    platform: str
    update_rule: UpdateRule
    dynamic_loss_scale: bool

    @property
    def devices_needed(self) -> int:
        return self.batch.replicas


@dataclass(frozen=True)
class Hyperparameters:
    """What reaches the device as arguments, beside each step's rate and loss scale."""

    seed: int
    coefficients: Mapping[str, float]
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
    notes: tuple[str, ...]

    def curves(self, length: Length) -> Curves:
        return Curves(
            length,
            learning_rate_curve(self.config.schedule, length),
            loss_scale_curve(self.loss_scale, length),
            self.program.dynamic_loss_scale,
        )

    def to_json(self) -> dict[str, Any]:
        batch, train = self.program.batch, self.config.train
        numbers = self.hyperparameters.coefficients
        rate = learning_rate_curve(self.config.schedule, sketched_length(self.config))(0)
        return {
            "format_version": FORMAT_VERSION,
            "devices_needed": self.program.devices_needed,
            "devices_requested": self.program.devices_needed,
            "global_batch": batch.global_size,
            "batch": vars(batch),
            "steps": train.steps,
            "epochs": train.epochs,
            "precision": self.program.precision,
            "stages": {
                "0": {
                    "learning_rate": rate,
                    "momentum": numbers.get("momentum"),
                    "dampening": numbers.get("dampening"),
                }
            },
            "notes": list(self.notes),
            "config": self.config.to_values(),
        }


def make_plan(config: Config, earlier_problems: Sequence[str] = ()) -> RunPlan:
    """Raise an `InputError` with the earlier problems and those found here, if there are any."""
    problems = list(check_config(config))
    hardware = config.hardware
    available = hardware.devices_per_host if isinstance(hardware, layout.Gpu) else None
    batch = plan_batch(config.batch, available or 1, problems)
    if available and batch.replicas > available:
        problems.append(
            f"batch.replicas={batch.replicas}: needs as many devices, but "
            f"hardware.devices_per_host={available}; raise that, or lower the replicas"
        )
    loss_scale = _decide_loss_scale(config)
    problems += check_loss_scale(loss_scale)
    refuse([*earlier_problems, *_unexplained(problems, earlier_problems)])

    if isinstance(config.schedule, OwnSchedule):
        learning_rate_curve(config.schedule, sketched_length(config))(0)
    optimizer = config.optimizer
    program = Program(
        task=config.task,
        precision=config.precision,
        batch=batch,
        platform=hardware.kind,
        update_rule=update_rule(optimizer),
        dynamic_loss_scale=bool(loss_scale.dynamic),
    )
    hyperparameters = Hyperparameters(
        seed=config.seed,
        coefficients=coefficients(optimizer),
        mean_reduction=optimizer.reduction == "mean",
        rate_factors=optimizer.rate_factors,
        no_decay=getattr(optimizer, "no_decay", None),
        growth_interval=loss_scale.growth_interval,
    )
    return RunPlan(config, program, hyperparameters, loss_scale, tuple(_notes(config)))


def _decide_loss_scale(config: Config) -> LossScaleSettings:
    settings = config.schedule.loss_scale
    if settings.dynamic is not None:
        return settings
    is_fixed = settings.value is not None or bool(settings.table)
    return settings.model_copy(update={"dynamic": config.precision == "float16" and not is_fixed})


def _unexplained(problems: list[str], earlier: Sequence[str]) -> list[str]:
    """A refused value was planned with its default, so what follows from that is no news."""
    refused = {re.split("[=:]", problem)[0] for problem in earlier}
    return [each for each in problems if refused.isdisjoint(re.findall(r"\w+(?:\.\w+)+", each))]


def _notes(config: Config) -> Iterator[str]:
    task, schedule = config.task, config.schedule
    if task.data != "files":
        yield f"{task.data} data: the losses mean nothing"
    elif isinstance(task, BertPretrainingSettings) and not task.train_files:
        yield "demo data: the text of Python's own help; name yours in task.train_files"
    is_overruled = isinstance(schedule, Piecewise) and 0 in (schedule.table or {})
    if is_overruled and schedule.differs_from_default("learning_rate"):
        yield "schedule.table has a key 0, which takes the place of schedule.learning_rate"
