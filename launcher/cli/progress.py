"""What a sweep shows while it runs: a line as each run ends, and on a terminal, bars."""

from collections.abc import Sequence

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from launcher.cli.tables import console, number
from launcher.experiment.folder import Experiment
from launcher.experiment.ranking import default_objective
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import result_status
from launcher.workers.requests import Train


class SweepProgress:
    def __init__(self, experiment: Experiment, total: int, is_shown: bool) -> None:
        self.failures: list[str] = []
        self._total, self._ended, self._is_shown = total, 0, is_shown
        self._bars = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (is_shown and console.is_terminal),
        )
        self._overall = self._bars.add_task("runs", total=total)
        self._running: dict[RunFolder, TaskID] = {}
        if is_shown:
            print(f"{total:,} to run in {experiment.path}", flush=True)
            self._bars.start()

    def on_tick(self, running: Sequence[Train]) -> None:
        for run in () if self._bars.disable else (request.folder for request in running):
            if run not in self._running:
                self._running[run] = self._bars.add_task(_label(run), total=None)
            status = run.recorded_status()
            self._bars.update(self._running[run], total=status.steps, completed=status.steps_done)

    def on_end(self, request: Train, failure: str | None) -> None:
        self.failures += [failure] if failure else []
        self._ended += 1
        if not self._is_shown:
            return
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
    return " ".join(run.provenance().swept) or run.path.name
