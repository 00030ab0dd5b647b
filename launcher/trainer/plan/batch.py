"""Batch arithmetic: global size = micro x accumulation x replicas."""

import math
from dataclasses import dataclass

from launcher.config.fields import invalid
from launcher.config.task import TaskSettings
from launcher.trainer.config.sections import BatchSettings

DEFAULT_MICRO = 16


@dataclass(frozen=True)
class BatchPlan:
    micro: int
    accumulation: int
    replicas: int
    device_iterations: int
    group: int | None = None  # how many examples a BatchTask sees together

    @property
    def global_size(self) -> int:
        return self.micro * self.accumulation * self.replicas

    @property
    def rows_per_micro_step(self) -> int:
        """The rows of one micro step, in which each replica runs one micro batch."""
        return self.micro * self.replicas


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _largest_divisor(total: int, limit: int) -> int:
    return max(each for each in divisors(total) if each <= limit)


def _choose_open_factors(
    settings: BatchSettings, default_replicas: int, hosts: int
) -> tuple[int, int]:
    """The micro batch and the replicas. Those left null are fitted to the global size."""
    given = (settings.micro or 1) * (settings.accumulation or 1) * (settings.replicas or 1)
    if settings.global_size is None or settings.global_size % given:
        return settings.micro or DEFAULT_MICRO, settings.replicas or default_replicas

    spare, replicas = settings.global_size // given, settings.replicas
    if replicas is None:
        unit = hosts if default_replicas % hosts == 0 else 1  # every host gets as many
        replicas = (
            unit * _largest_divisor(spare // unit, default_replicas // unit)
            if spare % unit == 0
            else unit
        )
        spare = max(spare // replicas, 1)
    fitted = spare if settings.accumulation else _largest_divisor(spare, DEFAULT_MICRO)
    return settings.micro or fitted, replicas


def _micro_for_groups(settings: BatchSettings, micro: int, replicas: int, group: int | None) -> int:
    """The micro batch nearest to the usual one with which a micro step holds whole groups."""
    size = settings.global_size
    if settings.micro or (size and settings.accumulation) or not (group := group or size):
        return micro
    least = math.lcm(group, replicas) // replicas
    if size is None:
        return least * max(micro // least, 1)
    spare, rest = divmod(size, least * replicas)
    return micro if rest else least * _largest_divisor(spare, max(DEFAULT_MICRO // least, 1))


def plan_batch(
    settings: BatchSettings,
    task: TaskSettings,
    default_replicas: int,
    hosts: int,
    problems: list[str],
) -> BatchPlan:
    size = settings.global_size
    micro, replicas = _choose_open_factors(settings, default_replicas, hosts)
    if task.is_batch_task:
        micro = _micro_for_groups(settings, micro, replicas, task.group_size)
    accumulation = settings.accumulation or 1
    if size is not None:
        accumulation, remainder = divmod(size, micro * replicas)
        if remainder:
            problems.append(_indivisible(size, micro, replicas))
        elif settings.accumulation not in (None, accumulation):
            problems.append(
                invalid(
                    "batch.accumulation",
                    settings.accumulation,
                    f"batch.global_size={size} with batch.micro={micro} and "
                    f"batch.replicas={replicas} makes it {accumulation}; leave one of the two out",
                    "batch.global_size",
                    "batch.micro",
                    "batch.replicas",
                )
            )
    accumulation = max(accumulation, 1)
    group = task.group_size or micro * accumulation * replicas if task.is_batch_task else None
    return BatchPlan(micro, accumulation, replicas, settings.device_iterations, group)


def _indivisible(size: int, micro: int, replicas: int) -> str:
    rows = micro * replicas
    ways_out = [f"batch.global_size={max(round(size / rows), 1) * rows}"]
    if size % replicas == 0:
        fitting = _largest_divisor(size // replicas, micro)
        ways_out.insert(0, f"batch.micro={fitting}")
    return invalid(
        "batch.global_size",
        size,
        f"is not a multiple of batch.micro x batch.replicas = {micro} x {replicas}; "
        f"use {' or '.join(ways_out)}",
        "batch.micro",
        "batch.replicas",
    )
