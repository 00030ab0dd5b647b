"""Cancelling runs, local or queued, so that each saves before its job is taken away."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.clusters.queued_jobs import QueuedJobs, cancel_jobs, look_up_jobs, runs_of
from launcher.experiment.folder import Experiment, writing_to
from launcher.experiment.jobs import Job
from launcher.experiment.run import ACTIVE, RunFolder, Stop

STOP = Stop("cancelled", "stopped by launcher cancel")
WAIT_SECONDS = 60.0
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Cancellation:
    asked: Sequence[RunFolder]  # the runs that had not ended
    still_saving: Sequence[RunFolder]
    problems: Sequence[str]  # why a scheduler could not be asked


def cancel(experiment: Experiment, runs: Sequence[RunFolder], is_whole: bool) -> Cancellation:
    """Cancel these runs. With `is_whole`, also any that are added meanwhile, and every job."""
    queued = look_up_jobs(experiment)
    with writing_to(experiment.path):
        if is_whole:
            with experiment.editing():  # so that no trial is drawn behind our back
                experiment.stop_file.touch()
                runs = experiment.runs()
        active = [r for r in runs if r.recorded_status().state in ACTIVE or queued.will_run(r)]
        for run in active:
            run.request_stop(STOP)
        # Waiting jobs go at once, and the others when their runs have saved.
        needless = [] if queued.problems else _needless_jobs(queued, is_whole)
        cancel_jobs(job for job in needless if queued.job_statuses[job.ticket].state == "pending")
        waiting = _wait_for_saves(active)
        # A job that is still saving ends by itself, and its scheduler would cut the save short.
        saving = {run.recorded_status().job for run in waiting}
        started = (job for job in needless if queued.job_statuses[job.ticket].state != "pending")
        cancel_jobs(job for job in started if job.ticket not in saving)
    return Cancellation(active, waiting, queued.problems)


def _needless_jobs(queued: QueuedJobs, is_whole: bool) -> list[Job]:
    def has_work(job: Job) -> bool:
        return job.array.is_search or any(map(queued.will_run, runs_of(job)))

    return [job for job in queued.jobs.values() if is_whole or not has_work(job)]


def _wait_for_saves(runs: Sequence[RunFolder]) -> Sequence[RunFolder]:
    """Return those that are still running."""
    deadline = time.monotonic() + WAIT_SECONDS
    while runs and time.monotonic() < deadline:
        for run in runs:
            run.record_unwatched_end(STOP.state, STOP.reason)
        time.sleep(POLL_SECONDS)
        runs = [run for run in runs if run.recorded_status().state in ACTIVE]
    return runs
