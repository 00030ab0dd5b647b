"""What a run shows: a progress bar on a terminal, plain lines elsewhere, and log.txt."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from launcher.experiment.metrics import Line

logger = logging.getLogger(__name__)
console = Console(highlight=False, markup=False, emoji=False)


class ConsoleHandler(logging.Handler):
    """Prints through Rich, which keeps the progress bar below the messages."""

    def emit(self, record: logging.LogRecord) -> None:
        is_on_bar = console.is_terminal and getattr(record, "is_on_bar", False)
        if is_on_bar or getattr(record, "is_for_file", False):
            return
        is_notice = record.levelno >= logging.WARNING
        prefix = f"{record.levelname.lower()}: " if is_notice else ""
        console.print(
            prefix + self.format(record), style="yellow" if is_notice else "", soft_wrap=True
        )


@contextmanager
def logging_to(handler: logging.Handler, level: str) -> Iterator[None]:
    root = logging.getLogger("launcher")
    root.propagate = False
    root.setLevel(level.upper())
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


@contextmanager
def output_to(log: IO[str]) -> Iterator[None]:
    """Catches what a task prints, and what libraries print from C."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    sys.stdout.flush()
    for descriptor in originals:
        os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def file_handler(stream: IO[str]) -> logging.Handler:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return handler


class ProgressDisplay:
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
