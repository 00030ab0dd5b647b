"""Keeping an eye on queued jobs, without pestering the scheduler."""

import dataclasses
import sys
import time
from collections.abc import Sequence

from launcher.cli.tables import count_states
from launcher.clusters.tracking import Queued, track
from launcher.experiment.folder import Experiment
from launcher.experiment.results import Result, read_results
from launcher.experiment.run import RunFolder

SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 30.0


class Tracker:
    """Asks often at first, and then less and less."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._started = experiment, time.monotonic()
        self._due, self._queued = self._started, Queued()

    def look(self) -> Queued:
        if (now := time.monotonic()) >= self._due:
            earlier, self._queued = self._queued, track(self._experiment)
            self._due = now + min(max((now - self._started) / 10, SHORTEST_PAUSE), LONGEST_PAUSE)
            if self._queued.problems != earlier.problems:
                warn_of_silence(self._experiment, self._queued)
        return self._queued


def current_results(
    experiment: Experiment, runs: Sequence[RunFolder], queued: Queued | None = None
) -> list[Result]:
    queued = queued or Tracker(experiment).look()
    return [
        dataclasses.replace(result, status=queued.status_of(result.run, result.status))
        for result in read_results(runs)
    ]


def warn_of_silence(experiment: Experiment, queued: Queued) -> None:
    if queued.problems and any(map(queued.will_run, experiment.runs())):
        print(f"warning: going by the files alone; {queued.problems[0]}", file=sys.stderr)


def wait_for_jobs(experiment: Experiment, runs: Sequence[RunFolder] | None) -> None:
    """Those of these runs, or all. A run's own status cannot tell whether it will be retried."""
    print("waiting; Ctrl-C leaves the jobs as they are", flush=True)
    tickets = {run.recorded_status().job for run in runs or ()}
    tracker, queued, shown = Tracker(experiment), None, ""
    holds: list[str] = []
    while True:
        if (latest := tracker.look()) is not queued:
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
