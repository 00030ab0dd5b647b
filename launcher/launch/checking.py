"""The checks that need a worker: the data, the task's own code, and the room on the disk."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.config.schema import Config
from launcher.config.values import format_bytes
from launcher.errors import RunError
from launcher.experiment.run import RunFolder
from launcher.launch.points import Point
from launcher.trainer.plan.schedules import Length
from launcher.workers.pool import Pool
from launcher.workers.requests import Check, Reply


def check_in_workers(pool: Pool, points: Sequence[Point], rebuild_cache: bool) -> list[Reply]:
    """Points that differ only in numbers such as rates and seeds share one check."""
    firsts: dict[object, Point] = {}
    for point in points:
        firsts.setdefault(_what_is_checked(point), point)
    requests, tasks = [], set()
    for point in firsts.values():
        task = repr(point.config.task)
        rebuild = rebuild_cache and task not in tasks
        requests.append(Check(point.config, point.provenance.origin, rebuild, _resumed(point)))
        tasks.add(task)
    replies = dict(zip(firsts, map(_with_death_as_problem, pool.check(requests)), strict=True))
    return [replies[_what_is_checked(point)] for point in points]


def _what_is_checked(point: Point) -> object:
    config, hyper = point.config, point.plan.hyperparameters
    program = getattr(config.task, "command", None) if point.plan.is_script else None
    patterns = tuple(hyper.rate_factors), hyper.no_decay
    evaluation = config.eval, config.checkpoint.keep_best
    span = config.schedule.start_epoch, config.train.drop_remainder, repr(config.validation)
    key, origin = program or point.plan.program.key, point.provenance.origin
    saved = repr(config.debug.collections), config.debug.hook
    return key, patterns, evaluation, span, saved, origin, _resumed(point)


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


def length_of(point: Point, checked: Reply) -> Length | None:
    """A script's is its own affair."""
    if checked.data is None or point.plan.is_inference:
        return None
    global_batch = point.plan.layout.batch.global_size
    return Length.for_data(point.config.train, checked.data["examples"], global_batch)


def disk_bytes(config: Config, checked: Reply) -> int:
    """What a finished run keeps. With no cadence of its own, it may well save only once."""
    settings = config.checkpoint
    has_cadence = settings.every_steps or settings.every_epochs
    newest = settings.keep_last if has_cadence else min(settings.keep_last, 1)
    return (
        checked.checkpoint_bytes * (newest + settings.keeps_best(config.eval))
        + checked.tensor_bytes
    )


def disk_warnings(output_dir: Path, needed: int) -> Iterator[str]:
    existing = next(folder for folder in (output_dir, *output_dir.parents) if folder.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        yield (
            f"the checkpoints and saved tensors will take at least {format_bytes(needed)}, and "
            f"{existing} has {format_bytes(free)} free; keep fewer, or set another output_dir"
        )
