"""Measuring a training layout, with the run's own data, feeder and step."""

import gc
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import jax
import numpy as np

from launcher.config.targets import allow_imports_from
from launcher.config.values import format_bytes
from launcher.errors import InputError
from launcher.trainer.evaluation import mean_losses
from launcher.trainer.plan.schedules import host_calls
from launcher.trainer.runners.protocol import StepResults
from launcher.trainer.runners.xla.devices import configure_jax, memory_limit
from launcher.trainer.runners.xla.traced import TracedProgram
from launcher.trainer.workload import TrainingWorkload, Workloads
from launcher.tuning.measuring.timing import median_milliseconds
from launcher.tuning.problems import Training
from launcher.tuning.problems.training import laid_out
from launcher.tuning.trials import Outcome, Trial
from launcher.workers.process_group import ProcessGroup

CHECKED_STEPS = 3
TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 5e-2}
SECONDS = 1.0


class LayoutMeasurer:
    """Checks and times layouts. Those of one config share its prepared data."""

    def __init__(self) -> None:
        self._workloads: Workloads | None = None

    def measure(self, trial: Trial, problem: Training) -> Outcome:
        allow_imports_from(problem.origin.import_dirs)
        plan = laid_out(problem.plan, trial.params)
        if self._workloads is None:
            with suppress(OSError):  # a task may open relative paths of its own
                os.chdir(problem.origin.start_dir)
            configure_jax(
                plan.layout.machine, Path(str(plan.config.cache_dir)), ProcessGroup(), False
            )
            self._workloads = Workloads(ProcessGroup())
        gc.collect()  # the last layout's state must leave the devices first
        workload = self._workloads.load(plan)
        traced = workload.traced
        assert isinstance(workload, TrainingWorkload) and isinstance(traced, TracedProgram)
        memory = traced.compiled("train").memory_analysis()
        needed, limit = traced.peak_bytes(memory), memory_limit(plan.layout.machine, traced.mesh)
        if needed > limit:
            return Outcome("out_of_memory", f"it needs {format_bytes(needed)} per device")
        if trial.until == "compiled":
            return Outcome("done")

        workload.initialize()
        first_metrics, tolerance = _first_metrics(workload), TOLERANCES[plan.config.precision]
        if trial.reference and not np.allclose(
            first_metrics, trial.reference, tolerance, tolerance, True
        ):
            raise InputError(f"it is wrong: it gives {first_metrics} in place of {trial.reference}")
        time = _milliseconds_per_step(workload) if trial.until == "timed" else None
        return Outcome("done", None, time, memory.temp_size_in_bytes, first_metrics)


def _first_metrics(workload: TrainingWorkload) -> list[float]:
    """The loss and the gradient's norm of the run's own first steps."""
    schedules, size = workload.schedules, workload.plan.layout.batch.device_iterations
    first_metrics = []
    for steps, batch in workload.batches(host_calls(0, CHECKED_STEPS, size)):
        numbers = (
            [*map(curve, steps)] for curve in (schedules.learning_rate, schedules.loss_scale)
        )
        results = jax.device_get(workload.runner.advance(batch, *numbers))
        for index in range(len(steps)):
            one = jax.tree.map(lambda values, index=index: float(values[index]), results)
            first_metrics += [
                mean_losses(one.loss_sums, one.loss_counts)["loss"],
                one.gradient_norm,
            ]
    return first_metrics


def _milliseconds_per_step(workload: TrainingWorkload) -> float:
    """The median step time. As in the loop, the host prepares a call while the last one runs."""

    def calls() -> Iterator[None]:
        unread: StepResults | None = None
        for _, batch in batches:
            before, unread = unread, workload.runner.advance(batch, [0] * size, scales)
            jax.device_get(before)
            yield

    size = workload.plan.layout.batch.device_iterations
    scales = [workload.schedules.loss_scale(0)] * size
    with closing(workload.batches(host_calls(0, 2**31, size))) as batches:
        running = calls()
        next(running)
        return median_milliseconds(lambda: next(running), SECONDS) / size
