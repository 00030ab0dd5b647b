"""Choosing the cluster, and the one that works on this machine while the launcher watches."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from launcher.cli.progress import SweepProgress
from launcher.cli.workers import make_pool
from launcher.clusters.mpi.job import mpiexec_command, rank_command
from launcher.config.cluster import ClusterSettings, Mpi, Queue
from launcher.errors import InputError, RunError
from launcher.experiment.folder import Experiment
from launcher.experiment.lease import Lease
from launcher.experiment.snapshot import Selection
from launcher.launch.cluster import Cluster, PendingRuns
from launcher.launch.launch import Launch, train_request
from launcher.launch.submission import Submission
from launcher.workers.pool import Pool
from launcher.workers.requests import Train


def cluster_for(settings: ClusterSettings) -> Cluster:
    return Submission(settings) if isinstance(settings, Queue) else Attended()


class Attended:
    """The `Cluster` of local and mpi."""

    def preview(self, work: PendingRuns, experiment: Experiment) -> list[str]:
        commands = []
        for point in work.points:
            if isinstance(settings := point.config.cluster, Mpi):
                mpiexec = mpiexec_command(settings, point.spec.resources.hosts)
                rank = rank_command(train_request(experiment, point, not work.is_one_run))
                commands.append(shlex.join([*mpiexec, *rank]) + "\n")
        return commands

    def open_pool(self, work: PendingRuns) -> Pool:
        return make_pool([point.spec for point in [*work.points, *work.probes]], work.size)

    def start(self, launch: Launch, work: PendingRuns, pool: Pool) -> int:
        if not work.is_one_run:
            points = [*work.points, *work.probes]
            selections = launch.select_code(points, Selection.for_this_machine)
            with launch.make_experiment().editing() as writer:
                work = work.with_snapshots(selections, writer)
        experiment = launch.freeze(work.points)
        work.begin_search(experiment)
        with experiment.attended() as lease:
            try:
                return self._train(experiment, work, pool, _DeletionWatcher(experiment, lease))
            except (InputError, OSError, RunError):
                if lease.is_lost:
                    raise experiment.deletion() from None
                raise

    def _train(
        self, experiment: Experiment, work: PendingRuns, pool: Pool, deletion: "_DeletionWatcher"
    ) -> int:
        waiting, search, is_sweep = iter(work.points), work.search, not work.is_one_run

        def next_run() -> Train | None:
            for point in waiting:
                request = train_request(experiment, point, is_quiet=is_sweep)
                if request.folder.requested_stop() is None:
                    return request
                request.folder.record_unwatched_end("cancelled", "cancelled before it started")
            return search.next_run() if search and work.trials else None

        with closing(SweepProgress(experiment, work.size, is_shown=is_sweep)) as progress:
            signal = pool.train(next_run, [deletion, progress, *([search] if search else [])])
        for point in work.points if progress.failures and not signal else ():
            # A launcher that started at the same moment may have reached it first.
            experiment.run(point.name).refuse_if_live()
        if progress.failures and not is_sweep:
            raise RunError(*progress.failures)
        return signal


@dataclass(frozen=True)
class _DeletionWatcher:
    """Ends the launch when its experiment is deleted, before it can meddle with a namesake."""

    experiment: Experiment
    lease: Lease

    def on_tick(self, running: Sequence[Train]) -> None:
        if self.lease.is_lost:
            raise self.experiment.deletion()

    def on_end(self, request: Train, failure: str | None) -> None:
        self.on_tick([])
