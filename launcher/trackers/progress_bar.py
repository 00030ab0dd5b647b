"""A training run's progress: a bar on a terminal, and a line in the log for each logged step."""

import logging
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from launcher.experiment.metrics import Line

logger = logging.getLogger(__name__)
console = Console(highlight=False, markup=False, emoji=False)


class ProgressBar:
    def __init__(self, first_step: int, steps: int, global_batch: int, has_bar: bool) -> None:
        self._steps, self._global_batch = steps, global_batch
        self._bar = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not (has_bar and console.is_terminal and logger.isEnabledFor(logging.INFO)),
        )
        self._task = self._bar.add_task("starting", total=steps, completed=first_step)
        self._bar.start()

    def __call__(self, line: Line) -> None:
        step, speed = line["step"], line["examples_per_second"]
        left = timedelta(seconds=round((self._steps - step - 1) * self._global_batch / speed))
        text = (
            f"loss {line['loss']:.4f}  rate {line['learning_rate']:.2e}  "
            f"{speed:,.0f} examples/s  {left} left"
        )
        self._bar.update(self._task, completed=step + 1, description=text)
        logger.info("step %d/%d  %s", step, self._steps, text, extra={"is_on_bar": True})
        if scores := [f"{k} {v:.4f}" for k, v in line.items() if k.startswith("eval_")]:
            logger.info("step %d  %s", step, "  ".join(scores))

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
