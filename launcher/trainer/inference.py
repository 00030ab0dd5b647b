"""Scoring and timing a model without training it: as a run of its own, or after a training."""

import dataclasses
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import numpy as np
import psutil

from launcher.experiment.metrics import Line
from launcher.trackers.files import MetricsFile, MetricsSink
from launcher.trainer.checkpoints.restoring import move_result
from launcher.trainer.data.batcher import Blocks
from launcher.trainer.debug.debugger import Debugger
from launcher.trainer.debug.profiler import Profiler, write_memory_report
from launcher.trainer.onnx.model_file import export_model
from launcher.trainer.outputs import add_notes, evaluate_into, record_start, running
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.workload import Workload
from launcher.workers.attempt import Attempt, Ending

logger = logging.getLogger(__name__)

PERCENTILES = (50, 90, 99)
NOT_REALTIME = (
    "inference.realtime: this process is not allowed it, and ran as usual; it takes CAP_SYS_NICE "
    "or a limit for rtprio"
)


class Stopped(Exception):
    """The run was asked to stop in the middle of a pass."""


class Inference:
    """Timed passes over the held-out data, by a runner that has its weights already."""

    def __init__(
        self, workload: Workload, attempt: Attempt, debugger: Debugger, profiler: Profiler
    ) -> None:
        assert workload.evaluator is not None
        self._workload, self._attempt, self._profiler = workload, attempt, profiler
        self._settings = workload.plan.config.inference
        watch = debugger.watching(workload, "PREDICT")
        self._evaluator = dataclasses.replace(workload.evaluator, run=self._timed_call, watch=watch)
        self._resident: Batch | None = None
        self._seconds: list[float] = []

    def passes(self, name: str, step: int = 0) -> Iterator[Line]:
        """The timings so far after each pass, and with the last one the scores, as `<name>_...`."""
        self._warm_up()
        with _realtime(self._attempt) if self._settings.realtime else ExitStack():
            for done in range(1, self._settings.passes + 1):
                scores = {}
                if done == self._settings.passes:
                    scores = evaluate_into(name, self._evaluator, self._attempt, step)
                else:
                    for _ in self._evaluator.rows(step):
                        pass
                yield self._timings(done) | {f"{name}_{key}": x for key, x in scores.items()}

    def _warm_up(self) -> None:
        """Make one untimed call, which pays for compiling and the first allocations."""
        workload, evaluator = self._workload, self._evaluator
        first = range(min(evaluator.size, evaluator.layout.batch.global_size))
        batch = workload.feeder.deliver(workload.batcher.for_evaluation(evaluator.split, first)[1])
        workload.runner.evaluate(batch)
        self._resident = batch if workload.plan.config.task.data == "synthetic" else None

    def _timed_call(self, blocks: Blocks) -> Any:
        if self._attempt.check_in():
            raise Stopped
        self._profiler.before_step(len(self._seconds))
        started = time.perf_counter()
        batch = self._resident or self._workload.feeder.deliver(blocks)
        outputs = self._workload.runner.evaluate(batch)
        self._seconds.append(time.perf_counter() - started)
        return outputs

    def _timings(self, passes: int) -> Line:
        latencies = 1000 * np.array(self._seconds)
        return {
            "examples_per_second": passes * self._evaluator.size / sum(self._seconds),
            "latency_mean_ms": float(latencies.mean()),
            **{f"latency_p{p}_ms": float(np.percentile(latencies, p)) for p in PERCENTILES},
            "latency_max_ms": float(latencies.max()),
        }


def run_inference(workload: Workload, attempt: Attempt) -> Ending:
    """Carry out an inference run. Each pass counts as a step, and a stopped run starts over."""
    assert workload.evaluator is not None
    config, writer, done = workload.plan.config, attempt.writer, 0
    parameters, size = workload.traced.parameters.count, workload.evaluator.size
    logger.info(f"inference: {parameters:,} parameters; {size:,} examples in each pass")
    record_start(workload, writer)
    workload.initialize()
    with ExitStack() as stack, suppress(Stopped):
        sinks: list[MetricsSink] = []
        if writer:
            writer.update(steps=config.inference.passes, steps_done=0, metrics={})
            sinks = [stack.enter_context(closing(MetricsFile(writer, 0))), attempt.trackers]
            attempt.trackers.start(0)
        write_memory_report(workload, writer)
        profiler = stack.enter_context(closing(Profiler(config.profile, writer)))
        inference = Inference(
            workload, attempt, Debugger(stack, workload, attempt, 0, {}), profiler
        )
        for done, metrics in enumerate(inference.passes("eval"), 1):
            logger.info("pass %d/%d  %s", done, config.inference.passes, _format_metrics(metrics))
            for sink in sinks:
                sink({"step": done - 1, **metrics})
            if writer:
                writer.update(steps_done=done, metrics={"step": done - 1, **metrics})
    if done < config.inference.passes:
        return {"state": "cancelled"}
    profiler.note_if_never_reached()
    export_model(workload, attempt)
    return {"state": "finished"}


def validate(
    training: Workload, validation: Workload, attempt: Attempt, debugger: Debugger, step: int
) -> Line | None:
    """Move the trained weights into the validation's layout, and score them. None if stopped."""
    move_result(training.runner, validation.runner, attempt)
    said = training.data.cache.notes
    add_notes(
        attempt.writer, (f"validation: {x}" for x in validation.data.cache.notes if x not in said)
    )
    try:
        with running(validation, attempt.writer, "validation_reports"):
            idle = Profiler(validation.plan.config.profile, None)
            *_, metrics = Inference(validation, attempt, debugger, idle).passes("validation", step)
    except Stopped:
        return None
    logger.info("validation  %s", _format_metrics(metrics))
    return {f"validation_{key.removeprefix('validation_')}": x for key, x in metrics.items()}


def _format_metrics(metrics: Line) -> str:
    return "  ".join(f"{name} {value:,.4g}" for name, value in metrics.items())


@contextmanager
def _realtime(attempt: Attempt) -> Iterator[None]:
    def schedule(policy: int, priority: int) -> None:
        # Linux schedules threads, and XLA's are running already.
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setscheduler(thread.id, policy, os.sched_param(priority))

    usual = os.sched_getscheduler(0), os.sched_getparam(0).sched_priority
    with ExitStack() as stack:
        try:
            schedule(os.SCHED_RR, os.sched_get_priority_min(os.SCHED_RR))
        except OSError:
            add_notes(attempt.writer, [NOT_REALTIME])
        else:
            stack.callback(schedule, *usual)
            logger.info("real-time scheduling is on")
        yield
