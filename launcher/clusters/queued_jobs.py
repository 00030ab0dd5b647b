"""Where an experiment's queued runs stand: by their own files first, then by the scheduler."""

import dataclasses
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.clusters.job_script import TERMINATED
from launcher.clusters.protocol import queue_for
from launcher.clusters.scheduler import JobStatus, Scheduler, read_log
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.jobs import Job, JobArray, job_arrays
from launcher.experiment.run import ACTIVE, ENDED, RunFolder, Status
from launcher.plugins import CLUSTERS, entry_points, not_installed

LAST_WORDS_LINES = 10_000  # a scheduler may add a few for each host


@dataclass
class QueuedJobs:
    """The jobs that have not ended, by ticket."""

    jobs: dict[str, Job] = field(default_factory=dict)
    job_statuses: dict[str, JobStatus] = field(default_factory=dict)  # none if asking has failed
    problems: list[str] = field(default_factory=list)

    @property
    def arrays(self) -> list[JobArray]:
        return list({job.array.name: job.array for job in self.jobs.values()}.values())

    @property
    def is_searching(self) -> bool:
        arrays = (array for array in self.arrays if array.is_search)
        return any(not array.experiment.stop_file.exists() for array in arrays)

    @property
    def is_stuck(self) -> bool:
        """Whether there are jobs, and all are held."""
        return 0 < sum(each.is_held for each in self.job_statuses.values()) == len(self.jobs)

    def add_unknown(self, arrays: Iterable[JobArray], problems: Iterable[str]) -> None:
        """Jobs whose scheduler cannot be asked count as not ended."""
        self.problems += problems
        self.jobs |= {job.ticket: job for array in arrays for job in array.jobs}

    def will_run(self, run: RunFolder) -> bool:
        """A run that was stopped only by a signal goes on if its job is started again."""
        if not self.jobs:
            return False
        status = run.recorded_status()
        return status.job in self.jobs and status.state not in ENDED and not run.requested_stop()

    def status_of(self, run: RunFolder, status: Status) -> Status:
        """The run's own status, unless its job is waiting to start."""
        job_status = self.job_statuses.get(status.job or "")
        if job_status and job_status.state == "pending" and self.will_run(run):
            reason = f"queued: {job_status.reason}" if job_status.reason else "queued"
            if job_status.is_held:
                reason = _hold_advice(self.jobs[str(status.job)], job_status)
            return dataclasses.replace(status, state="pending", reason=reason)
        return status

    def hold_advice(self) -> list[str]:
        """A line for each held job, also for one of a search that has no run at present."""
        held = (
            (self.jobs[ticket], each) for ticket, each in self.job_statuses.items() if each.is_held
        )
        return [_hold_advice(job, job_status) for job, job_status in held]


def _hold_advice(job: Job, job_status: JobStatus) -> str:
    """Cancelling and resuming replaces the job, and disturbs no other if it has only one run."""
    experiment, names = job.array.experiment, job.array.runs[job.index]
    is_single = len(names) == 1 and not job.array.is_search
    folder = shlex.quote(str(experiment.run(names[0]).path if is_single else experiment.path))
    command = job_status.release or f"launcher cancel {folder} && launcher resume {folder}"
    return f"job {job_status.id} is held and needs action: {job_status.reason}; type {command}"


def look_up_jobs(experiment: Experiment) -> QueuedJobs:
    """Ask the schedulers, and write down what became of the runs whose jobs have ended."""
    queued = QueuedJobs()
    arrays = [array for array in job_arrays(experiment) if not array.ended_file.exists()]
    installed = entry_points(CLUSTERS)
    for array in arrays:
        if (kind := array.settings.kind) not in installed:
            queued.add_unknown([array], [not_installed(CLUSTERS, kind)])
    for scheduler, own in _by_scheduler(x for x in arrays if x.settings.kind in installed).items():
        try:
            seen = scheduler.look(own)
        except InputError as error:
            queued.add_unknown(own, error.problems)
            continue
        for array in own:
            _note_statuses(array, seen, queued)
    return queued


def _by_scheduler(arrays: Iterable[JobArray]) -> dict[Scheduler, list[JobArray]]:
    groups: dict[Scheduler, list[JobArray]] = {}
    for array in arrays:
        groups.setdefault(queue_for(array.settings).scheduler(), []).append(array)
    return groups


def cancel_jobs(jobs: Iterable[Job]) -> None:
    jobs = list(jobs)
    for scheduler, arrays in _by_scheduler(job.array for job in jobs).items():
        names = {array.name for array in arrays}
        scheduler.cancel([job for job in jobs if job.array.name in names])


def _note_statuses(array: JobArray, seen: dict[str, JobStatus], queued: QueuedJobs) -> None:
    is_sent = array.id is not None
    listed = next((seen[job.ticket] for job in array.jobs if job.ticket in seen), None)
    if listed and not is_sent:  # the launcher was killed before it could note the id
        array = dataclasses.replace(array, id=queue_for(array.settings).array_id(listed.id))
    is_settled = is_sent
    for job in array.jobs:
        job_status = seen.get(job.ticket) or (_status_of_unlisted(job) if is_sent else None)
        if job_status and job_status.state in ACTIVE:
            queued.jobs[job.ticket], queued.job_statuses[job.ticket] = job, job_status
            is_settled = False
        elif job_status:
            is_settled &= _record_end(job, job_status)
    if is_settled:
        with suppress(OSError):  # the folder may be a colleague's
            array.ended_file.touch()


def _status_of_unlisted(job: Job) -> JobStatus:
    """For a job that its scheduler has forgotten."""
    status = job.exit_status()
    if status in (None, 0):
        return JobStatus("lost", "its job is gone, and left no word")
    if status == TERMINATED:
        return JobStatus("cancelled", "its job was stopped by SIGTERM")
    return JobStatus("failed", f"its job exited with status {status}")


def _record_end(job: Job, job_status: JobStatus) -> bool:
    """Return whether no run of the job is left open."""
    is_settled, reason = True, job_status.reason
    # A run takes any SIGTERM for a cancel, and only the scheduler knows why one was sent.
    knows_better = bool(job_status.id) and job_status.state != "cancelled"

    def is_open(run: RunFolder) -> bool:
        state = run.recorded_status().state
        was_signalled = state == "cancelled" and not run.requested_stop()
        return state in ACTIVE or (was_signalled and knows_better)

    for run in filter(is_open, runs_of(job)):
        if job_status.state == "failed" and (last := _last_words(job)):
            reason = f"{job_status.reason}; its log ends: {last[:300]}"
        try:
            with run.take() as writer:
                if writer.status.job == job.ticket and is_open(run):
                    writer.update(state=job_status.state, reason=reason)
        except (InputError, OSError):  # on another host, its owner does not look dead yet
            is_settled = False
    return is_settled


def _last_words(job: Job) -> str:
    """The last line of a job's log that is not the scheduler's."""
    prefixes = queue_for(job.array.settings).log_prefixes
    lines = [line for line in read_log(job.log_file, LAST_WORDS_LINES).splitlines() if line.strip()]
    own = [line for line in lines if not line.startswith(prefixes)]
    return (own or lines or [""])[-1]


def runs_of(job: Job) -> Iterator[RunFolder]:
    """Those that are still the job's own. A search's jobs have the trials that they drew, too."""
    experiment = job.array.experiment
    listed = map(experiment.run, job.array.runs[job.index])
    for run in experiment.runs() if job.array.is_search else listed:
        if run.recorded_status().job == job.ticket:
            yield run
