"""From a config to its plan, by way of all the checks."""

import dataclasses
from collections.abc import Iterator

from launcher.config.context import PlanContext
from launcher.config.fields import unused_without
from launcher.errors import InputError, refuse
from launcher.trainer.backends import backend_of
from launcher.trainer.config.schedule import Piecewise, ScheduleSettings
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.config.validation import problem_of_validation, validation_config
from launcher.trainer.debug.checks import check_debug
from launcher.trainer.plan.checks import (
    check_config,
    check_inference,
    check_loss_scale,
    check_overruled,
    check_parts,
    check_task,
    check_tuning,
)
from launcher.trainer.plan.groups import check_batch_task
from launcher.trainer.plan.layout import plan_layout
from launcher.trainer.plan.optimizer import check_scaling, coefficients, scale_stages, update_rule
from launcher.trainer.plan.run_plan import Hyperparameters, Program, RunPlan


def make_plan(config: TrainerConfig, context: PlanContext | None = None) -> RunPlan:
    """A config's plan. Raises an `InputError` with all the problems that the config has."""
    backend = backend_of(config.hardware)
    loss_scale, optimizer = backend.loss_scale(config), config.optimizer
    context = context or PlanContext()
    problems = [
        *check_config(config),
        *backend.check(config),
        *check_task(config),
        *check_batch_task(config),
        *check_inference(config, context.typed),
        *check_overruled(config.schedule, context.typed),
        *_check_linear_end(config.schedule),
        *check_debug(config, context.typed),
        *check_tuning(config.tuning),
        *check_loss_scale(loss_scale),
        *check_scaling(config.execution_mode, optimizer),
    ]
    try:
        refuse(check_parts(config.task))
        layout = plan_layout(config)
    except InputError as error:
        problems += error.problems
    validation = None
    if config.validation and not (problems or config.inference.enabled):
        try:
            validation = make_plan(validation_config(config, layout.batch.group))
        except InputError as error:
            problems += [problem_of_validation(config, problem) for problem in error.problems]
    refuse(problems)

    ema = {} if config.ema.decay is None else {"ema_decay": config.ema.decay}
    rule = None if config.inference.enabled else update_rule(optimizer, bool(ema))
    program = Program(
        config.task, config.precision, layout, rule, bool(rule and loss_scale.dynamic)
    )
    hyperparameters = Hyperparameters(
        seed=config.seed,
        stages=scale_stages(
            config.execution_mode, layout.placement.stages, coefficients(optimizer) | ema
        ),
        clip_norm=optimizer.clip_norm,
        mean_reduction=optimizer.reduction == "mean",
        rate_factors=optimizer.rate_factors,
        no_decay=getattr(optimizer, "no_decay", None),
        growth_interval=loss_scale.growth_interval,
    )
    plan = RunPlan(config, context, program, hyperparameters, loss_scale)
    return _joined(plan, validation) if validation else plan


def _joined(training: RunPlan, validation: RunPlan) -> RunPlan:
    """The training's plan with its validation's. Both get the devices of the larger."""
    count = max(plan.layout.machine.devices_per_host for plan in (training, validation))
    training, validation = (
        plan.with_layout(machine=dataclasses.replace(plan.layout.machine, devices_per_host=count))
        for plan in (training, validation)
    )
    return dataclasses.replace(training, validation=validation)


def on_sized_hardware(plan: RunPlan) -> RunPlan:
    """The plan on the smallest hardware that holds it, where the backend has to choose a size."""
    devices = plan.layout.machine.devices_per_host
    if (hardware := backend_of(plan.config.hardware).sized_hardware(devices)) is None:
        return plan
    return make_plan(plan.config.model_copy(update={"hardware": hardware}), context=plan.context)


def _check_linear_end(schedule: ScheduleSettings) -> Iterator[str]:
    if isinstance(schedule, Piecewise) and schedule.final_learning_rate is None:
        needed = "schedule.final_learning_rate"
        yield from unused_without(schedule, "schedule", ["decay_every_steps"], needed)
