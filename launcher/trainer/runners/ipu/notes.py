"""Where a run on an IPU, or its simulation, differs from the same run elsewhere."""

from collections.abc import Iterator

from launcher.trainer.config.hardware import POPART_KEYS, Ipu
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.plan.layout import Layout
from launcher.trainer.plan.schedules import learning_rate_curve, loss_scale_curve, sketched_length
from launcher.trainer.runners.ipu.rules import check_ipu_layout

SIMULATED_KEYS = ("stochastic_rounding",)


def notes_on_ipu(ipu: Ipu, config: TrainerConfig, layout: Layout) -> Iterator[str]:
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
    length, schedule = sketched_length(config), config.schedule
    curves = {
        "learning rate": learning_rate_curve(schedule, length),
        "loss scale": loss_scale_curve(schedule.loss_scale, length),
    }
    # A curve changes at its table's keys, or else soon after the start or before the end.
    keys = [*(getattr(schedule, "table", None) or ()), *(schedule.loss_scale.table or ())]
    likely = {1, length.steps - 2, length.steps - 1, getattr(schedule, "decay_steps", None) or 1}
    likely |= {*keys, *(key * length.steps_per_epoch for key in keys)}
    steps = [step for step in likely if 0 < step < length.steps and step % iterations]
    for name, curve in curves.items():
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
