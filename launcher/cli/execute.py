"""What launching and resuming print: warnings, a sweep's progress, and the summary."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from launcher.cli.planning import print_left_out, print_warnings
from launcher.cli.summary import print_queued, print_run_summary, print_sweep_summary
from launcher.cli.tables import console, number
from launcher.cli.watching import wait_for_jobs
from launcher.config.app_lines import as_typed
from launcher.experiment.folder import Experiment
from launcher.experiment.ranking import default_objective
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import result_status
from launcher.launch.preparing import Prepared
from launcher.launch.problems import Problems
from launcher.launch.starting import start
from launcher.workers.requests import Train


class Outcome(NamedTuple):
    status: int  # to exit with
    runs: list[RunFolder]  # that the command stands for
    experiment: Experiment


def execute(prepared: Prepared) -> Outcome:
    started = start(prepared, _Terminal())
    experiment, work = started.experiment, started.work
    if started.is_idle:
        print("Nothing is left to run.")
    if count := started.queued_before:
        print(f"{count:,} were queued or running already, and stay as they are")
        print_warnings(work.queued.hold_advice())
    if started.cluster and started.has_jobs:
        if not started.cluster.waits_for_runs:
            print_queued(experiment)
            return Outcome(0, started.runs, experiment)
        wait_for_jobs(experiment, None if work.search else started.runs)

    runs = started.runs
    if work.is_one_run:
        print_run_summary(runs[0])
    else:
        print_sweep_summary(experiment, runs)
    return Outcome(started.exit_status(), runs, experiment)


class _Terminal:
    def warn(self, warnings: Iterable[str]) -> None:
        print_warnings(warnings)

    def left_out(self, problems: Problems) -> None:
        print_left_out(problems)

    def progress(self, experiment: Experiment, runs: int) -> "closing[_SweepProgress]":
        return closing(_SweepProgress(experiment, runs))


class _SweepProgress:
    """A line as each run ends, and on a terminal, bars."""

    def __init__(self, experiment: Experiment, total: int) -> None:
        self._total, self._ended = total, 0
        self._bars = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._overall = self._bars.add_task("runs", total=total)
        self._running: dict[RunFolder, TaskID] = {}
        print(f"{total:,} to run in {experiment.path}", flush=True)
        self._bars.start()

    def on_tick(self, running: Sequence[Train]) -> None:
        for run in () if self._bars.disable else (request.folder for request in running):
            if run not in self._running:
                self._running[run] = self._bars.add_task(_label(run), total=None)
            status = run.recorded_status()
            self._bars.update(self._running[run], total=status.steps, completed=status.steps_done)

    def on_end(self, request: Train, failure: str | None) -> None:
        self._ended += 1
        run = request.folder
        self._bars.update(self._overall, completed=self._ended)
        if run in self._running:
            self._bars.remove_task(self._running.pop(run))
        status = result_status(run)
        metric = default_objective(request.config.to_values(), list(status.metrics)).metric
        score = f"{metric} {number(status.metrics[metric])}" if metric in status.metrics else ""
        outcome = failure or status.reason or score
        line = f"[{self._ended}/{self._total}] {status.state:<9} {_label(run)}  {outcome}"
        console.print(line.rstrip(), soft_wrap=True)

    def close(self) -> None:
        if not self._bars.disable:
            self._bars.stop()


def _label(run: RunFolder) -> str:
    return " ".join(map(as_typed, run.provenance().swept)) or run.path.name
