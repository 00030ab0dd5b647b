"""Running a launch's points from this machine, while the launcher stays and watches."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from launcher.clusters.mpiexec import joined_hosts, joined_worker
from launcher.clusters.protocol import cluster_for
from launcher.errors import InputError, RunError
from launcher.experiment.folder import Experiment
from launcher.experiment.lease import Lease
from launcher.experiment.snapshot import Selection
from launcher.experiment.spec import RunSpec
from launcher.launch.launch import Launch, PendingRuns, train_request
from launcher.launch.waiting import settled
from launcher.workers.allocation import Allocation, allocate
from launcher.workers.pool import Pool, Watcher
from launcher.workers.requests import Train, Worker

# Shows a sweep of so many runs while it goes on.
ShowProgress = Callable[[Experiment, int], AbstractContextManager[Watcher]]


class Foreground:
    """The `Starter` for a cluster without a queue."""

    def preview(self, work: PendingRuns, experiment: Experiment) -> list[str]:
        requests = (train_request(experiment, x, not work.is_one_run) for x in work.points)
        lines = (cluster_for(each.config.cluster).command_line(each) for each in requests)
        return [f"{line}\n" for line in lines if line]

    def open_pool(self, work: PendingRuns) -> Pool:
        specs = [point.spec for point in [*work.points, *work.probes]]
        workers = specs[0].config.cluster.local_workers
        if workers > 1 and joined_hosts():
            raise InputError(
                "cluster.workers: under mpiexec the ranks are one worker; leave it out"
            )
        needs = (spec.resources for spec in specs)
        gpus = max(x.hosts * x.devices_per_host if x.devices == "gpu" else 0 for x in needs)
        # Allocations keep their size however few runs are left, so that a resume changes no result.
        allocations = allocate(workers, gpus, specs[0].config.cluster.gpu_sharing)
        return Pool(allocations[: work.size], _start_worker)

    def start(self, launch: Launch, work: PendingRuns, pool: Pool, show: ShowProgress) -> int:
        if not work.is_one_run:
            points = [*work.points, *work.probes]
            selections = launch.select_code(points, Selection.for_this_machine)
            with launch.make_experiment().editing() as writer:
                work = work.with_snapshots(selections, writer)
        experiment = launch.freeze(work.points)
        work.begin_search(experiment)
        with experiment.launcher_lease() as lease:
            try:
                return _train(work, pool, _LaunchWatcher(experiment, lease), show)
            except (InputError, OSError, RunError):
                if lease.is_lost:
                    raise experiment.deletion() from None
                raise


def _start_worker(spec: RunSpec, allocation: Allocation) -> Worker:
    cluster = cluster_for(spec.config.cluster)
    return joined_worker(spec.resources.hosts) or cluster.start_worker(spec, allocation)


@dataclass(frozen=True)
class _LaunchWatcher:
    """Collects failures, and ends the launch if its experiment is deleted.

    Otherwise it could meddle with a new experiment of the same name.
    """

    experiment: Experiment
    lease: Lease
    failures: list[str] = field(default_factory=list)

    def on_tick(self, running: Sequence[Train]) -> None:
        if self.lease.is_lost:
            raise self.experiment.deletion()

    def on_end(self, request: Train, failure: str | None) -> None:
        self.on_tick([])
        if failure:
            self.failures.append(failure)


def _train(work: PendingRuns, pool: Pool, watcher: _LaunchWatcher, show: ShowProgress) -> int:
    experiment, search = watcher.experiment, work.search
    waiting, is_sweep = iter(work.points), not work.is_one_run

    def next_run() -> Train | None:
        for point in waiting:
            request = train_request(experiment, point, is_quiet=is_sweep)
            if request.folder.requested_stop():
                request.folder.record_unwatched_end("cancelled", "cancelled before it started")
            elif ready := settled(request):
                return ready
        return search.next_run() if search and work.trials else None

    with show(experiment, work.size) if is_sweep else nullcontext() as progress:
        watchers: list[Watcher | None] = [watcher, progress, search]
        signal = pool.train(next_run, [each for each in watchers if each])
    for point in work.points if watcher.failures and not signal else ():
        # A launcher that started at the same moment may have reached it first.
        experiment.run(point.name).refuse_if_live()
    if watcher.failures and not is_sweep:
        raise RunError(*watcher.failures)
    return signal
