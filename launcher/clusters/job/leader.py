"""A job's first host: it starts the job's runs, watches them, and counts retries."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Protocol

from launcher.apps.protocol import plan_stored
from launcher.clusters.job.hosts import WorkerGroup, tell
from launcher.clusters.job.rendezvous import Rendezvous
from launcher.clusters.job_script import RUN_FAILED, START_AGAIN, TERMINATED
from launcher.clusters.protocol import queue_for
from launcher.clusters.queued_jobs import runs_of
from launcher.errors import InputError
from launcher.experiment.jobs import Job
from launcher.experiment.run import ENDED, RunFolder, RunWriter
from launcher.experiment.spec import RunSpec
from launcher.workers.allocation import Allocation, allocate
from launcher.workers.pool import Pool, Watcher
from launcher.workers.requests import Train, Worker
from launcher.workers.signals import PAUSE_SIGNAL, WARNING_SIGNALS
from launcher.workers.worker_process import WorkerProcess

# Of the time that a warning gives, this much may go into saving. The rest is for requeueing.
FRACTION_FOR_SAVING = 0.85


class Trials(Watcher, Protocol):
    """A search, as a job sees it."""

    problem: str | None  # why it gave up before its budget

    @property
    def trials_left(self) -> int: ...

    def next_run(self) -> Train | None: ...


# Completes the plan of a run that has waited for another experiment. None if the run fails at that.
Settle = Callable[[Train], Train | None]


def lead(job: Job, join_search: Callable[[Job], Trials | None], settle: Settle) -> int:
    """Return the job's exit status."""
    job.array.ended_file.unlink(missing_ok=True)
    rendezvous = Rendezvous(job) if job.array.resources.hosts > 1 else None

    def start_worker(spec: RunSpec, allocation: Allocation) -> Worker:
        return WorkerGroup(rendezvous, allocation) if rendezvous else WorkerProcess(allocation)

    settings, resources = job.array.settings, job.array.resources
    gpus = resources.devices_per_host if resources.devices == "gpu" else 0
    with Pool(allocate(settings.local_workers, gpus, settings.gpu_sharing), start_worker) as pool:
        status = Leader(job, pool, join_search(job), settle).work()
    if status == START_AGAIN:
        (job.folder / "again").touch()
    tell(rendezvous.links if rendezvous else (), status)
    return status


class Leader:
    def __init__(
        self, job: Job, pool: Pool, search: Trials | None = None, settle: Settle = lambda x: x
    ) -> None:
        self._job, self._pool, self._settings = job, pool, job.array.settings
        self._waiting = runs_of(job)
        self._search, self._settle = search, settle
        self._deadline: float | None = None  # set by the warning
        self._has_met_a_fault = False
        self._saved_before: dict[RunFolder, int] = {}

    def work(self) -> int:
        """Return the job's exit status."""
        search = self._search
        watchers: list[Watcher] = [self, search] if search else [self]
        if self._pool.train(self._next_run, watchers):
            return TERMINATED
        if search and search.problem:
            raise InputError(search.problem)
        states = {run.recorded_status().state for run in runs_of(self._job)}
        is_cut_short = self._deadline is not None or self._has_met_a_fault
        if is_cut_short and (states & {"pending", "running"} or (search and search.trials_left)):
            return START_AGAIN
        # A trial that fails is part of a search, and should not hold up what depends on it.
        good = {"finished", "pruned", "failed"} if search else {"finished", "pruned"}
        return 0 if states <= good else RUN_FAILED

    def on_tick(self, running: Sequence[Train]) -> None:
        if self._deadline is None and self._is_warned():
            seconds = queue_for(self._settings).seconds_after_warning()
            self._deadline = time.monotonic() + FRACTION_FOR_SAVING * seconds
            self._pool.stop(PAUSE_SIGNAL)
        elif self._deadline is not None and time.monotonic() > self._deadline:
            self._pool.kill()

    def on_end(self, request: Train, failure: str | None) -> None:
        run, status = request.folder, request.folder.recorded_status()
        if status.failure_kind == "machine":
            self._has_met_a_fault = True
            self._record_fault(run, str(status.reason))
        elif status.state == "pending" and run.last_save() == self._saved_before[run]:
            self._record_fault(run, "it saved no checkpoint in its folder before its time was up")
        elif status.state == "cancelled" and run.requested_stop() is None:
            self._pool.stop(signal.SIGTERM)  # the signal came to another process of the job
        status = run.recorded_status()
        _log(f"{run.path.name}: {status.state}; {failure or status.reason or 'done'}")

    def _is_warned(self) -> bool:
        is_signalled = not signal.sigpending().isdisjoint(WARNING_SIGNALS)
        return is_signalled or (self._job.folder / "warned").exists()

    def _next_run(self) -> Train | None:
        while not self._has_met_a_fault and (request := self._next_claimed()):
            run = request.folder
            if ready := self._settle(request):
                self._saved_before[run] = run.last_save()
                _log(f"{run.path.name}: starting")
                return ready
            _log(f"{run.path.name}: not started; {run.recorded_status().reason}")
        return None

    def _next_claimed(self) -> Train | None:
        if run := next(filter(self._claim, self._waiting), None):
            return Train(plan_stored(run.config()), run.provenance().origin, run, is_quiet=True)
        return self._search.next_run() if self._search else None

    def _claim(self, run: RunFolder) -> bool:
        """Make a run pending, if it is to go on."""
        if run.recorded_status().state in ENDED:
            return False
        # An earlier start on another host looks alive until its lease has run out.
        deadline = time.monotonic() + 2 * self._settings.lease_seconds
        while run.owner() and time.monotonic() < deadline:
            time.sleep(0.5)
        with suppress(InputError), run.take() as writer:
            if writer.status.job != self._job.ticket or writer.status.state in ENDED:
                return False
            if stop := run.requested_stop():
                writer.update(**vars(stop))
            elif writer.status.state == "running":
                self._count_fault(writer, "its job was ended before it could save")
            else:
                writer.update(state="pending")
            return writer.status.state == "pending"
        return False

    def _record_fault(self, run: RunFolder, reason: str) -> None:
        with suppress(InputError), run.take() as writer:
            self._count_fault(writer, reason)

    def _count_fault(self, writer: RunWriter, reason: str) -> None:
        """Only faults with no new checkpoint between them add up."""
        status, saved, limit = writer.status, writer.folder.last_save(), self._settings.max_retries
        faults = 1 if saved > status.saved_at_fault else status.faults + 1
        if faults > limit:
            reason += f"; no retry is left of cluster.max_retries={limit}"
        state = "failed" if faults > limit else "pending"
        writer.update(
            state=state, reason=reason, failure_kind="machine", faults=faults, saved_at_fault=saved
        )


def _log(news: str) -> None:
    print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {news}", flush=True)
