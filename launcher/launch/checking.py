"""The checks that need a worker: the data, the task's own code, and the room on the disk."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.config.values import format_bytes
from launcher.errors import RunError
from launcher.experiment.run import RunFolder
from launcher.launch.points import Point
from launcher.workers.pool import Pool
from launcher.workers.requests import Check, Reply


def check_in_workers(pool: Pool, points: Sequence[Point], rebuild_cache: bool) -> list[Reply]:
    """One reply for each point. Points with the same `check_key` share a check."""
    firsts: dict[object, Point] = {}
    for point in points:
        firsts.setdefault(_what_is_checked(point), point)
    requests, tasks = [], set()
    for point in firsts.values():
        task = repr(point.config.task)
        rebuild = rebuild_cache and task not in tasks
        requests.append(Check(point.spec, point.provenance.origin, rebuild, _resumed(point)))
        tasks.add(task)
    replies = dict(zip(firsts, map(_with_death_as_problem, pool.check(requests)), strict=True))
    return [replies[_what_is_checked(point)] for point in points]


def _what_is_checked(point: Point) -> object:
    return point.spec.check_key, point.origin, _resumed(point)


def _resumed(point: Point) -> RunFolder | None:
    """The run, if it goes on from its own checkpoint in place of task.init_from."""
    run = point.earlier
    return run if run and point.config.task.init_from and run.saved_steps() else None


def _with_death_as_problem(reply: Reply) -> Reply:
    if reply.failure:
        raise RunError(reply.failure)
    if reply.death:
        return dataclasses.replace(reply, problems=[f"task: {reply.death} while checking it"])
    return reply


def disk_warnings(output_dir: Path, needed: int) -> Iterator[str]:
    existing = next(folder for folder in (output_dir, *output_dir.parents) if folder.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        yield (
            f"the checkpoints and saved tensors will take at least {format_bytes(needed)}, and "
            f"{existing} has {format_bytes(free)} free; keep fewer, or set another output_dir"
        )
