"""What launching and resuming share: check, start, sum up."""

import dataclasses
import sys
from collections.abc import Sequence

from launcher.cli.clusters import cluster_for
from launcher.cli.planning import print_left_out, print_warnings
from launcher.cli.summary import print_queued, print_run_summary, print_sweep_summary
from launcher.cli.watching import wait_for_jobs
from launcher.config.cluster import Queue
from launcher.errors import InputError
from launcher.experiment.run import RunFolder
from launcher.launch.cluster import PendingRuns
from launcher.launch.launch import Launch
from launcher.launch.points import Point
from launcher.launch.resuming import changes_to_queued
from launcher.workers.pool import Pool


def execute(
    launch: Launch, work: PendingRuns, asked: Sequence[Point]
) -> tuple[int, list[RunFolder]]:
    """Return the exit status, and the runs that the command stands for."""
    work = work.with_points(launch.versions.assign)
    deciding = [*work.points, *work.probes, *asked, *(work.search.probes if work.search else ())]
    for change in changes_to_queued(asked, work.queued):
        if not work.size:
            raise InputError(change)
        print(f"warning: {change}", file=sys.stderr)
    settings, signal = deciding[0].config.cluster if deciding else None, 0
    if settings and work.size:
        cluster = cluster_for(settings)
        with cluster.open_pool(work) as pool:
            work = _checked(launch, pool, work)
            signal = cluster.start(launch, work, pool)
    else:
        print_warnings(launch.versions.warnings)
        if launch.versions.has_news:
            launch.freeze([])
        print("Nothing is left to run.")
    experiment = launch.planned_experiment
    runs = [*work.kept, *(experiment.run(point.name) for point in work.points)]

    if still_queued := sum(map(work.queued.will_run, work.kept)):
        print(f"{still_queued:,} were queued or running already, and stay as they are")
        print_warnings(work.queued.hold_advice())
    if isinstance(settings, Queue) and (work.size or still_queued or work.queued.is_searching):
        if not settings.wait:
            print_queued(experiment)
            return 0, runs
        wait_for_jobs(experiment, None if work.search else runs)
    runs = experiment.runs() if work.search else runs

    if work.is_one_run:
        print_run_summary(runs[0])
    else:
        print_sweep_summary(experiment, runs)
    if work.search and work.search.problem:
        raise InputError(work.search.problem)
    is_done = runs and all(run.status().state in ("finished", "pruned") for run in runs)
    is_cut_short = signal and (work.search or not is_done)
    return (128 + signal if is_cut_short else 0 if is_done else 1), runs


def _checked(launch: Launch, pool: Pool, work: PendingRuns) -> PendingRuns:
    if work.probes:
        launch.check(pool, work.probes, runs_each=work.trials / len(work.probes))
    points = launch.check(pool, work.points) if work.points else []
    print_left_out(launch.problems)
    print_warnings(launch.warnings())
    work = dataclasses.replace(work, points=points)
    return work.with_points(lambda points: [*map(launch.versions.reassigned, points)])
