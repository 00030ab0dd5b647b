"""How much room on the disk the debugger's collections will take."""

import math

from launcher.trainer.debug.collections import Mode
from launcher.trainer.debug.selection import Selection
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import sketched_length
from launcher.trainer.runners.protocol import TracedModel
from launcher.trainer.timetable import Cadence
from launcher.trainer.tracing import tensors_of
from launcher.trainer.workload import TrainingWorkload, Workload


def tensor_bytes(plan: RunPlan, traced: TracedModel, workload: Workload | None = None) -> int:
    """Without a workload the data is not counted: an epoch is guessed, and a pass is one batch."""
    config, batches = plan.config, int(plan.config.eval.max_examples != 0)
    if not config.debug.saves:
        return 0
    if workload:
        held_out = workload.evaluator.size if workload.evaluator else 0
        batches = math.ceil(held_out / workload.plan.layout.batch.global_size)
    steps: dict[Mode, int] = {"PREDICT": batches * config.inference.passes}
    if not plan.is_inference:
        length = sketched_length(config)
        if isinstance(workload, TrainingWorkload):
            length = workload.curves.length
        periods = Cadence.of(config.eval, length).periods
        evaluations = math.ceil(length.steps / min(periods, default=length.steps))
        steps = {"TRAIN": length.steps, "EVAL": batches * evaluations}
    return sum(
        Selection(config.debug, mode, tensors_of(plan, traced, mode)).bytes_below(count)
        for mode, count in steps.items()
    )
