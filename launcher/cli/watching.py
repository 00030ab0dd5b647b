"""For the commands that show queued jobs: polling the scheduler, and reporting what changes."""

import dataclasses
import sys
import time
from collections.abc import Sequence

from launcher.cli.tables import count_states
from launcher.clusters.queued_jobs import QueuedJobs, look_up_jobs
from launcher.experiment.folder import Experiment
from launcher.experiment.results import Result, read_results
from launcher.experiment.run import RunFolder

SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 30.0


class JobPoller:
    """Asks the scheduler about an experiment's jobs: often at first, and then less and less."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._started = experiment, time.monotonic()
        self._due, self._queued = self._started, QueuedJobs()

    def look(self) -> QueuedJobs:
        if (now := time.monotonic()) >= self._due:
            earlier, self._queued = self._queued, look_up_jobs(self._experiment)
            self._due = now + min(max((now - self._started) / 10, SHORTEST_PAUSE), LONGEST_PAUSE)
            if self._queued.problems != earlier.problems:
                _warn_if_unreachable(self._experiment, self._queued)
        return self._queued


def current_results(
    experiment: Experiment, runs: Sequence[RunFolder], queued: QueuedJobs | None = None
) -> list[Result]:
    queued = queued or JobPoller(experiment).look()
    return [
        dataclasses.replace(result, status=queued.status_of(result.run, result.status))
        for result in read_results(runs)
    ]


def _warn_if_unreachable(experiment: Experiment, queued: QueuedJobs) -> None:
    if queued.problems and any(map(queued.will_run, experiment.runs())):
        print(f"warning: going by the files alone; {queued.problems[0]}", file=sys.stderr)


def wait_for_jobs(experiment: Experiment, runs: Sequence[RunFolder] | None) -> None:
    """Wait for the jobs of these runs, or for all: a run's status cannot tell of a retry."""
    print("waiting; Ctrl-C leaves the jobs as they are", flush=True)
    tickets = {run.recorded_status().job for run in runs or ()}
    poller, queued, shown = JobPoller(experiment), None, ""
    holds: list[str] = []
    while True:
        if (latest := poller.look()) is not queued:
            queued = latest
            if not (queued.jobs.keys() & tickets if runs else queued.jobs):
                return
            statuses = (queued.status_of(run, run.status()) for run in runs or experiment.runs())
            if (counts := count_states(statuses)) != shown:
                print(shown := counts, flush=True)
            known, holds = set(holds), queued.hold_advice()
            for advice in holds:
                if advice not in known:
                    print(advice, flush=True)
        time.sleep(SHORTEST_PAUSE / 4)
