"""Passing on the metrics that a script reports, as the loop does with its own."""

import json
import logging
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from launcher.config.sections import LogSettings
from launcher.experiment.files import Tail
from launcher.experiment.metrics import Line, read_metrics
from launcher.experiment.run import RunWriter
from launcher.training.outlets import MetricsFile, StatusFile, open_trackers

logger = logging.getLogger(__name__)


class ScriptMetrics:
    """The script appends to an inbox in the lease, so a superseded one can spoil nothing."""

    def __init__(self, writer: RunWriter | None, settings: LogSettings) -> None:
        self._writer, self._settings = writer, settings
        self.inbox = writer.scratch() if writer else Path(os.devnull)
        self._tail = Tail(self.inbox)
        self._outlets: list[Callable[[Line], None]] = []
        self._stack = ExitStack()
        self._lines_read = 0
        self._complaints: set[str] = set()
        earlier = read_metrics(writer.folder) if writer else []
        self._next_step = earlier[-1]["step"] + 1 if earlier else 0
        self.has_diverged = False

    @property
    def has_reported(self) -> bool:
        return bool(self._outlets)

    def read(self) -> bool:
        """Return whether there was anything new."""
        texts = self._tail.new_lines()
        for text in texts:
            self._lines_read += 1
            try:
                line = self._parse(text) if text.strip() else None
            except ValueError as error:
                self._complain("", f"metrics line {self._lines_read} was left out: {error}")
                continue
            if line:
                self._pass_on(line)
        return bool(texts)

    def close(self) -> None:
        if self._writer and not self._writer.is_lost:
            with self.inbox.open("ab") as inbox:
                inbox.write(b"\n")  # the last line may lack one
            self.read()
        self._stack.close()

    def _parse(self, text: bytes) -> Line:
        line = json.loads(text)
        if not isinstance(line, dict):
            raise ValueError("it is no object")
        step = line.pop("step", self._next_step)
        if type(step) not in (int, float) or step < 0 or step % 1 != 0:
            raise ValueError(f"its step is {step!r}")
        numbers: Line = {}
        for name, value in line.items():
            if isinstance(value, int | float | None):
                numbers[name] = math.nan if value is None else float(value)
            else:
                self._complain(name, f"the metric {name} was left out where it is {value!r:.40}")
        return {"step": int(step)} | numbers if numbers else {}

    def _complain(self, subject: str, complaint: str) -> None:
        """Once for each subject, and also in the status, since a sweep shows no logs."""
        if self._writer and subject not in self._complaints:
            self._complaints.add(subject)
            note = f'{complaint}; write JSON objects of numbers, as in {{"step": 0, "loss": 1.5}}'
            logger.warning("%s", note)
            self._writer.add_notes(note)

    def _pass_on(self, line: Line) -> None:
        if not self._outlets:
            self._open_outlets(line["step"])
        self._next_step = line["step"] + 1
        self.has_diverged = not math.isfinite(line["loss"]) if "loss" in line else self.has_diverged
        for outlet in self._outlets:
            outlet(line)

    def _open_outlets(self, first_step: int) -> None:
        """Only the script knows where it resumes, so its first report decides what is redone."""
        writer, stack = self._writer, self._stack
        assert writer is not None
        kept = (line for line in read_metrics(writer.folder) if line["step"] < first_step)
        writer.update(steps_done=first_step, metrics={k: v for x in kept for k, v in x.items()})
        status_file = StatusFile(writer)
        stack.callback(status_file.flush)
        self._outlets += [
            stack.enter_context(closing(MetricsFile(writer, first_step))),
            status_file,
        ]
        self._outlets += open_trackers(stack, self._settings, writer, first_step)
