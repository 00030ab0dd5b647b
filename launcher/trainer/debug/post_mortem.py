"""`debug.float_checks`: handing the examples of a step that diverged to the checker."""

import itertools
from typing import Any

import jax
import numpy as np

from launcher.trainer.debug.float_checks import failing_operation
from launcher.trainer.debug.reductions import INFINITIES, NANS
from launcher.trainer.debug.tensors import Readings
from launcher.trainer.runners.parameters import path_name
from launcher.trainer.runners.protocol import Batch, StepResults
from launcher.trainer.runners.xla.traced import TracedProgram
from launcher.trainer.workload import TrainingWorkload
from launcher.workers.process_group import ProcessGroup

MAX_EXAMPLES = 64


def find_operation(
    workload: TrainingWorkload,
    process_group: ProcessGroup,
    step: int,
    result: StepResults,
    readings: Readings,
) -> str:
    """All processes must call it."""
    arrays, traced, found = workload.runner.export(), workload.traced, None
    assert isinstance(traced, TracedProgram)
    if process_group.is_leader:
        state = jax.tree.map_with_path(lambda path, _: arrays[path_name(path)], traced.plain_shapes)
        rows, places = _global_batch(workload, step), _suspects_first(readings)
        examples = (jax.tree.map(lambda x, n=place: x[n : n + 1], rows) for place in places)
        is_mean = workload.plan.hyperparameters.mean_reduction
        factors = {
            name: result.loss_scale / (count if is_mean and count else 1)
            for name, count in result.loss_counts.items()
        }
        some = itertools.islice(examples, MAX_EXAMPLES)
        found = failing_operation(traced.steps.training, state.trained, state.frozen, some, factors)
    return process_group.broadcast(
        found or f"none of up to {MAX_EXAMPLES} examples fails alone on a CPU"
    )


def _global_batch(workload: TrainingWorkload, step: int) -> Batch:
    def joined(*blocks: np.ndarray) -> Any:
        return np.concatenate(blocks, axis=2)[0]

    layout = workload.plan.layout
    batcher = workload.batcher.for_hosts(range(layout.machine.hosts))
    blocks = batcher.for_training(workload.data.main, workload.order, workload.fed_at(step))
    rows = jax.tree.map(joined, *(blocks[x.host, x.ordinal] for x in layout.infeed.enqueues))
    return jax.tree.map(lambda leaf: leaf[rows.mask], rows)


def _suspects_first(readings: Readings) -> list[int]:
    by_example = [each.pieces for each in readings.values() if each.replicas is not None]
    faults = np.sum([each[NANS] + each[INFINITIES] for each in by_example], axis=0)
    return np.argsort(-faults, kind="stable").tolist()
