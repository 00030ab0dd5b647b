"""From planned points to started runs: assign versions, check, and then run or submit."""

import dataclasses
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from launcher.clusters.protocol import queue_for
from launcher.config.cluster import ClusterSettings
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.run import RunFolder
from launcher.launch.foreground import Foreground, ShowProgress
from launcher.launch.launch import Launch, PendingRuns
from launcher.launch.preparing import Prepared
from launcher.launch.problems import Problems
from launcher.launch.resuming import changes_to_queued
from launcher.launch.submission import Submission
from launcher.workers.pool import Pool, Watcher


class Starter(Protocol):
    """One of the two ways to start runs: in the foreground, or through a queue."""

    def preview(self, work: PendingRuns, experiment: Experiment) -> list[str]:
        """The scripts, manifests or commands that would start the work. No scheduler is asked."""

    def open_pool(self, work: PendingRuns) -> Pool:
        """Workers on this machine, to check the points in. What is quick to refuse comes first."""

    def start(self, launch: Launch, work: PendingRuns, pool: Pool, show: ShowProgress) -> int:
        """Freeze checked work, and run or submit it. Return the signal that stopped it, or 0."""


def starter_for(settings: ClusterSettings) -> Starter:
    return Submission(queue_for(settings)) if settings.is_queued else Foreground()


class Display(Protocol):
    """What the user is shown while runs are checked and started."""

    def warn(self, warnings: Iterable[str]) -> None: ...

    def left_out(self, problems: Problems) -> None: ...

    def progress(self, experiment: Experiment, runs: int) -> AbstractContextManager[Watcher]: ...


@dataclass(frozen=True)
class Started:
    """What a command has started. Its runs have ended, unless `has_jobs`."""

    experiment: Experiment
    work: PendingRuns
    cluster: ClusterSettings | None
    signal: int  # the one that stopped the runs, or 0
    is_idle: bool  # nothing was left to run

    @property
    def runs(self) -> list[RunFolder]:
        """Those that the command stands for. A search stands for all its trials so far."""
        if self.work.search:
            return self.experiment.runs()
        return [*self.work.kept, *(self.experiment.run(x.name) for x in self.work.points)]

    @property
    def queued_before(self) -> int:
        """How many of the runs an earlier command has queued."""
        return sum(map(self.work.queued.will_run, self.work.kept))

    @property
    def has_jobs(self) -> bool:
        work, is_queued = self.work, self.cluster and self.cluster.is_queued
        return bool(is_queued and (work.size or work.queued.is_searching or self.queued_before))

    def exit_status(self) -> int:
        """For when the runs have ended. Raises an `InputError` if a search gave up."""
        search, runs = self.work.search, self.runs
        if search and search.problem:
            raise InputError(search.problem)
        is_done = runs and all(run.status().state in ("finished", "pruned") for run in runs)
        if self.signal and (search or not is_done):
            return 128 + self.signal
        return 0 if is_done else 1


def start(prepared: Prepared, display: Display) -> Started:
    launch, asked = prepared.launch, prepared.points
    work = prepared.work.with_points(launch.versions.assign)
    points = [*work.points, *work.probes, *asked, *(work.search.probes if work.search else ())]
    for change in changes_to_queued(asked, work.queued):
        if not work.size:
            raise InputError(change)
        display.warn([change])
    cluster, signal = points[0].config.cluster if points else None, 0
    is_idle = not work.size
    if cluster and not is_idle:
        starter = starter_for(cluster)
        with starter.open_pool(work) as pool:
            work = _checked(launch, pool, work, display)
            signal = starter.start(launch, work, pool, display.progress)
    else:
        display.warn(launch.versions.warnings)
        if launch.versions.starts_new_version:
            launch.freeze([])
    return Started(launch.planned_experiment, work, cluster, signal, is_idle)


def _checked(launch: Launch, pool: Pool, work: PendingRuns, display: Display) -> PendingRuns:
    if work.probes:
        launch.check(pool, work.probes, runs_each=work.trials / len(work.probes))
    points = launch.check(pool, work.points) if work.points else []
    display.left_out(launch.problems)
    display.warn(launch.warnings())
    work = dataclasses.replace(work, points=points)
    return work.with_points(lambda points: [*map(launch.versions.reassigned, points)])
