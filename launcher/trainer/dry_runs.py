"""Runs that do half of the work, to find out which half is slow or broken."""

import logging
import time
from collections.abc import Callable
from contextlib import closing

from launcher.trainer.timetable import host_calls
from launcher.trainer.workload import TrainingWorkload, Workload
from launcher.workers.attempt import Ending

logger = logging.getLogger(__name__)


def compile_only(workload: Workload) -> Ending:
    """`infeed.skip_enqueue`."""
    workload.runner.compile()
    reason = "infeed.skip_enqueue: the step was compiled on shapes, and nothing was fed"
    return {"state": "finished", "reason": reason}


def measure_input(workload: TrainingWorkload, is_asked_to_stop: Callable[[], bool]) -> Ending:
    """`infeed.benchmark_only`."""
    batch, steps = workload.plan.layout.batch, workload.curves.length.steps
    calls = host_calls(0, steps, batch.device_iterations)
    started, done = time.perf_counter(), 0
    with closing(workload.feeder.build_ahead(workload.build, calls)) as built:
        for call, _ in built:
            done = call.stop
            if is_asked_to_stop():
                break
    rate = done * batch.global_size / (time.perf_counter() - started)
    logger.info("the input gives %s examples/s", f"{rate:,.0f}")
    return {
        "state": "finished" if done == steps else "cancelled",
        "reason": "infeed.benchmark_only: batches were built, and nothing was trained",
        "steps_done": done,
        "metrics": {"input_examples_per_second": rate},
    }
