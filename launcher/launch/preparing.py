"""What a launch or a resume has left to run, given the runs and jobs that exist already."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.clusters.mpiexec import joined_hosts
from launcher.clusters.queued_jobs import QueuedJobs, look_up_jobs
from launcher.config.sweep import Sweep
from launcher.errors import InputError, refuse, require_extra
from launcher.experiment.folder import SET_ASIDE, Experiment
from launcher.experiment.relocation import follow_move
from launcher.experiment.search_record import SearchRecord
from launcher.launch.launch import Launch, PendingRuns
from launcher.launch.points import PlannedPoints, Planner, Point, planner_of
from launcher.launch.resuming import (
    Changes,
    amended_point,
    matched_with_runs,
    split_runnable,
    stored_points,
    swept_keys_among,
    to_restart,
)
from launcher.launch.versions import Versions

if TYPE_CHECKING:
    from launcher.launch.search import Search


@dataclass(frozen=True)
class Options:
    """The flags of a launch."""

    adopt: bool = False
    skip_invalid: bool = False
    retry_failed: bool = False
    restart: bool = False


@dataclass(frozen=True)
class Prepared:
    launch: Launch
    work: PendingRuns
    points: Sequence[Point]  # all that the command names, also those that need no run


def prepare_launch(
    planner: Planner,
    planned: PlannedPoints,
    searched: Sweep | None,
    command: Sequence[str],
    options: Options,
) -> Prepared:
    """For a search, `searched` is its space and the planned points are probes of that."""
    points, search = planned.points, None
    first, config = points[0], points[0].config
    output_dir = Path(config.output_dir)
    experiment = Experiment(output_dir / config.name) if config.name else None
    if options.restart and experiment is None:
        raise InputError("--restart: needs a name; without one, each launch starts anew anyway")
    if experiment:
        follow_move(experiment, Path(planner.origin.working_dir))
    queued = look_up_jobs(experiment) if experiment else QueuedJobs()
    replaced: list[Path] = []
    if experiment and options.restart:
        replaced = to_restart(experiment, None if searched else points, queued)
    elif experiment and not searched:
        points = matched_with_runs(experiment, points)
    if searched:
        from launcher.launch.search import Search

        record = SearchRecord.read(experiment) if experiment and not options.restart else None
        search = Search(planner, searched, points, record)
        points = stored_points(experiment.runs() if experiment and record else [], like=config)
    to_run, kept = split_runnable(
        points, queued, options.retry_failed, len(points) == 1 and not search
    )
    versions = Versions(experiment, first, options.adopt or options.restart, is_resume=False)
    launch = Launch(
        command, output_dir, experiment, versions, options.skip_invalid, planned.problems, replaced
    )
    return Prepared(launch, PendingRuns(to_run, kept, search, queued), points)


def prepare_resume(
    folder: Path, changes: Changes, command: Sequence[str], retry_failed: bool
) -> Prepared:
    """`folder` is an experiment, or one of its runs."""
    experiment, runs = Experiment.find(folder)
    refuse(
        f"{run.path}: was set aside by --restart; to go on with it, move it back to runs/"
        for run in runs
        if run.path.parent.name == SET_ASIDE
    )
    follow_move(experiment)
    is_whole = folder.absolute() == experiment.path
    record = SearchRecord.read(experiment) if is_whole else None
    refuse(swept_keys_among(changes.overrides, runs) if runs[1:] and not record else ())
    queued = look_up_jobs(experiment)

    planner = functools.cache(lambda origin: planner_of(origin, joined_hosts()))
    points = [amended_point(planner(run.provenance().origin), run, changes) for run in runs]
    search = _search(experiment, record, changes.overrides) if record else None
    refuse(
        f"{line}: this folder holds no search; leave it out"
        for line in changes.overrides
        if line.lstrip("+~").startswith("search") and not search
    )
    to_run, kept = split_runnable(points, queued, retry_failed, len(runs) == 1 and not search)
    if (like := next(iter([*points, *(search.probes if search else ())]), None)) is None:
        raise InputError(f"{folder}: has no runs; launch some")
    versions = Versions(experiment, like, changes.adopt, is_resume=True)
    launch = Launch(command, experiment.path, experiment, versions)
    return Prepared(launch, PendingRuns(to_run, kept, search, queued), points)


def _search(experiment: Experiment, record: SearchRecord, overrides: Sequence[str]) -> "Search":
    require_extra("search", "search", "optuna")
    from launcher.launch.search import continued_search

    return continued_search(experiment, record, overrides, joined_hosts())
