"""The layout that the launcher chooses for a training on a CPU, where the user leaves it open.

XLA spreads small products badly over several cores, and a large batch's activations fall out of
their caches. So each core gets a replica, and each replica small micro batches without padding.
"""

import bisect
import functools
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.config.task import ModelSize
from launcher.config.values import format_value
from launcher.trainer.config.layout import BUCKETS_KEY, Replicated
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.config.sections import AutoLayoutSettings
from launcher.trainer.plan.batch import DEFAULT_MICRO, divisors
from launcher.trainer.plan.planning import make_plan
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import Length
from launcher.wording import counted

# A run with less work than this is over in seconds, in any layout.
MIN_RUN_FLOPS = 1e12
# A replica needs this much in each step to repay the exchange, and a micro batch its loop.
MIN_REPLICA_FLOPS, MIN_MICRO_FLOPS = 5e9, 2e9
# Each replica exchanges all gradients, and each micro batch adds them up. So for each parameter:
REPLICA_FLOPS_PER_PARAMETER, MICRO_FLOPS_PER_PARAMETER = 1000, 500
# XLA keeps one more core busy for each such amount of work in an example.
FLOPS_PER_CORE = 1e11
# The work that one core does in the time that a further bucket takes to compile.
COMPILE_FLOPS = 2e11
MAX_BUCKETS, BUCKET_UNIT = 4, 16
MAX_REMAINING = 0.97  # of the time, after one more bucket
# For its weights, two moments and two copies of the gradients.
BYTES_PER_PARAMETER = 20
# Points of a sweep run side by side up to this size, each with this much memory.
MAX_WORKERS, MAX_SHARING_STEP_FLOPS, WORKER_BYTES = 8, 5e10, 2**31


@dataclass(frozen=True)
class Measured:
    """What checking a run has found out."""

    size: ModelSize
    examples: int | None  # None for a stream
    lengths: Sequence[int] = ()  # of a sample of the examples, without their padding


def is_open(plan: RunPlan) -> bool:
    """Whether this is plain training on one host's CPU."""
    config, mode = plan.config, plan.config.execution_mode
    hardware, infeed = config.hardware, config.infeed
    return (
        (hardware.kind, infeed.kind, hardware.hosts or 1) == ("cpu", "per_host", 1)
        and not (hardware.devices_per_host or hardware.assignment or infeed.benchmark_only)
        and isinstance(mode, Replicated)
        and mode.tensor == 1
        and not (plan.is_inference or config.task.is_batch_task)
        and config.tuning.golden is None
    )


def has_open_buckets(plan: RunPlan) -> bool:
    padding, mode = plan.config.task.skippable_padding, plan.config.execution_mode
    is_given = BUCKETS_KEY in plan.context.chosen_keys or bool(vars(mode).get("length_buckets"))
    return is_open(plan) and padding is not None and not (padding.needs or is_given)


def depends_on_data(plan: RunPlan) -> bool:
    """Whether the choice may yet change, when the launch has read the data and traced the model."""
    size, steps = plan.config.task.size_estimate, plan.config.train.steps
    if not (size and steps):
        return is_open(plan)
    return has_open_buckets(plan) and _work(plan, size, steps) >= MIN_RUN_FLOPS


def with_auto_layout(plan: RunPlan, measured: Measured | None = None) -> RunPlan:
    """Without `measured`, it goes by the keys alone, and chooses no buckets."""
    config, size = plan.config, plan.config.task.size_estimate or (measured and measured.size)
    if not (size and is_open(plan)):
        return plan
    total, steps = plan.layout.batch.global_size, config.train.steps or math.inf
    if measured:
        steps = Length.for_data(config.train, measured.examples, total).steps
    chosen = AutoLayoutSettings.model_construct()
    if (work := _work(plan, size, steps)) >= MIN_RUN_FLOPS:
        replicas, micro = _replicas_and_micro(config, size, total)
        buckets = None
        if measured and has_open_buckets(plan):
            buckets = _buckets(measured, micro, total, work / replicas) or None
        if buckets or total * size.flops >= 2 * MIN_REPLICA_FLOPS:
            chosen = AutoLayoutSettings(replicas=replicas, micro=micro, length_buckets=buckets)
    if vars(chosen) == vars(config.auto_layout):
        return plan
    return make_plan(config.model_copy(update={"auto_layout": chosen}), plan.context)


def _work(plan: RunPlan, size: ModelSize, steps: float) -> float:
    return steps * plan.layout.batch.global_size * size.flops


def describe_choice(auto: AutoLayoutSettings) -> str:
    text = f"{counted(auto.replicas or 1, 'replica')} with micro batches of {auto.micro}"
    buckets = auto.length_buckets
    return f"{text} and length buckets {format_value(buckets)}" if buckets else text


def _replicas_and_micro(config: TrainerConfig, size: ModelSize, total: int) -> tuple[int, int]:
    """They keep the global batch, and every factor of it that the user has given."""
    batch = config.batch
    spare = total // ((batch.micro or 1) * (batch.accumulation or 1) * (batch.replicas or 1))
    least = max(MIN_REPLICA_FLOPS, REPLICA_FLOPS_PER_PARAMETER * size.parameters)
    fitting = (
        _memory_bytes()
        // config.cluster.local_workers
        // 3
        // (BYTES_PER_PARAMETER * size.parameters)
    )
    cores = _cores_per_run(config) // max(size.flops // FLOPS_PER_CORE, 1)
    most = max(min(cores, total * size.flops // least, fitting), 1)
    replicas = batch.replicas or max(n for n in divisors(spare) if n <= most)
    if batch.micro or batch.accumulation:
        return replicas, batch.micro or total // replicas // (batch.accumulation or 1)
    least = max(MIN_MICRO_FLOPS, MICRO_FLOPS_PER_PARAMETER * size.parameters)
    sizes = [n for n in divisors(total // replicas) if n <= DEFAULT_MICRO]
    return replicas, next((n for n in sizes if n * size.flops >= least), sizes[-1])


def _buckets(measured: Measured, micro: int, rows: int, work: float) -> tuple[int, ...]:
    """Add the bucket that saves the most, for as long as that repays its compile."""
    lengths, full = measured.lengths, measured.size.positions or 0
    # Each step's rows are sorted, and a micro batch is as long as its longest.
    steps = [sorted(lengths[n : n + rows]) for n in range(0, len(lengths), rows)]
    longest = sorted(each[n : n + micro][-1] for each in steps for n in range(0, len(each), micro))

    def cost(buckets: Sequence[int]) -> float:
        sizes = sorted([*buckets, full])
        ends = [bisect.bisect_right(longest, size) for size in sizes[:-1]] + [len(longest)]
        padded = sum(size * (b - a) for size, a, b in zip(sizes, [0, *ends], ends, strict=False))
        return work * padded / (full * len(longest)) + COMPILE_FLOPS * len(buckets)

    unit = BUCKET_UNIT * max(full // (32 * BUCKET_UNIT), 1)
    chosen: list[int] = []
    while len(chosen) < MAX_BUCKETS:
        best = min(([*chosen, size] for size in range(unit, full, unit)), key=cost, default=chosen)
        if cost(best) >= MAX_REMAINING * cost(chosen):
            break
        chosen = best
    return tuple(sorted(chosen))


def workers_for(plan: RunPlan, points: int) -> int:
    """How many points of a local sweep to run side by side. Only small models are known to fit."""
    size, total = plan.config.task.size_estimate, plan.layout.batch.global_size
    if not (size and is_open(plan)) or plan.layout.batch.replicas > 1 or plan.config.debug.eager:
        return 1
    is_small = BYTES_PER_PARAMETER * size.parameters <= WORKER_BYTES // 8
    if not is_small or total * size.flops > MAX_SHARING_STEP_FLOPS:
        return 1
    return max(min(points, _cores(), MAX_WORKERS, _memory_bytes() // 2 // WORKER_BYTES), 1)


def _cores_per_run(config: TrainerConfig) -> int:
    cluster = config.cluster
    cores = getattr(cluster, "cpus", None) or 1 if cluster.is_queued else _cores()
    return max(cores // cluster.local_workers, 1) if isinstance(cores, int) else 1


def _cores() -> int:
    """A container may see all of its host's cores, and be allowed the time of only a few."""
    cores = len(os.sched_getaffinity(0))
    quota, period = _cgroup_limit("cpu.max") or (cores, 1)
    return max(min(cores, quota // period), 1)


def _memory_bytes() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([total, *_cgroup_limit("memory.max")])


@functools.cache
def _cgroup_limit(name: str) -> tuple[int, ...]:
    with suppress(OSError, ValueError):  # the file is missing, or says max
        return tuple(map(int, Path("/sys/fs/cgroup", name).read_text().split()))
    return ()
