"""What launching and resuming share: check, freeze, train, sum up."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.cli.planning import print_left_out
from launcher.cli.progress import SweepProgress
from launcher.cli.summary import print_run_summary, print_sweep_summary
from launcher.cli.workers import make_pool
from launcher.clusters.pool import Pool
from launcher.clusters.requests import Train
from launcher.errors import InputError, RunError
from launcher.experiment.folder import Experiment
from launcher.experiment.run import RunFolder
from launcher.sweeps.launch import Launch, train_request
from launcher.sweeps.points import Point

if TYPE_CHECKING:
    from launcher.sweeps.search import Search


@dataclass(frozen=True)
class Work:
    points: Sequence[Point]  # to be run
    kept: Sequence[RunFolder]  # asked for too, and left as they are
    search: "Search | None" = None

    @property
    def size(self) -> int:
        return len(self.points) + (self.search.trials_left if self.search else 0)

    @property
    def is_one_run(self) -> bool:
        return self.search is None and len(self.points) + len(self.kept) == 1


def execute(launch: Launch, work: Work) -> tuple[int, list[RunFolder]]:
    """Return the exit status, and the runs that the command stands for."""
    launch.refuse_changed_files()
    runs, signal = list(work.kept), 0
    if work.size:
        probes = work.search.probes if work.search and work.search.trials_left else []
        with make_pool([each.plan for each in [*work.points, *probes]], work.size) as pool:
            points = _check(launch, pool, work, probes)
            experiment = launch.freeze(points)
            runs += [experiment.run(point.name) for point in points]
            with experiment.attended():
                signal = _train(pool, experiment, points, work)
    else:
        launch.record_adoption()
        print("Nothing is left to run.")
    assert launch.experiment is not None
    runs = launch.experiment.runs() if work.search else runs

    if work.is_one_run:
        print_run_summary(runs[0])
    else:
        print_sweep_summary(launch.experiment, runs)
    if work.search and work.search.problem:
        raise InputError(work.search.problem)
    is_done = all(run.status().state in ("finished", "pruned") for run in runs)
    is_cut_short = signal and (work.search or not is_done)
    return (128 + signal if is_cut_short else 0 if is_done else 1), runs


def _check(launch: Launch, pool: Pool, work: Work, probes: Sequence[Point]) -> list[Point]:
    if probes:
        launch.check(pool, probes, runs_each=(work.size - len(work.points)) / len(probes))
    points = launch.check(pool, work.points) if work.points else []
    print_left_out(launch.problems)
    for warning in launch.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    return points


def _train(pool: Pool, experiment: Experiment, points: Sequence[Point], work: Work) -> int:
    waiting, search = iter(points), work.search
    total = work.size - len(work.points) + len(points)
    if search:
        search.begin(experiment)

    def next_run() -> Train | None:
        for point in waiting:
            request = train_request(experiment, point, is_quiet=not work.is_one_run)
            if request.folder.requested_stop() is None:
                return request
            request.folder.record_unwatched_end("cancelled", "cancelled before it started")
        return search.next_run() if search else None

    with closing(SweepProgress(experiment, total, is_shown=not work.is_one_run)) as progress:
        signal = pool.train(next_run, [progress, search] if search else [progress])
    if work.is_one_run and progress.failures:
        raise RunError(*progress.failures)
    return signal
