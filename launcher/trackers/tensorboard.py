"""Trackers, and TensorBoard as one. They show copies of metrics, so their errors fail no run."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from launcher.config.secrets import masked
from launcher.errors import disk_fault
from launcher.experiment.metrics import Line
from launcher.experiment.run import RunWriter
from launcher.trackers import event_file
from launcher.trackers.event_file import EventFile
from launcher.wording import first_line

logger = logging.getLogger(__name__)


class Tracker:
    """After an error it gets nothing more in this attempt, and a note says so."""

    writes_only_to_the_run = True

    def __init__(self, name: str, writer: RunWriter) -> None:
        self._name, self._writer = name, writer
        self.has_failed = False

    def __call__(self, line: Line) -> None:
        self.add_lines([line])

    def add_lines(self, lines: Iterable[Line]) -> None:
        if not self.has_failed:
            with self.noting_errors():
                self._add_lines(lines)

    def replace_lines(self, lines: Iterable[Line]) -> None:
        """Show these in place of all so far, if this tracker can take anything back."""

    def close(self) -> None:
        with self.noting_errors():
            self._close()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """A fault of the run's own disk is still raised: the checkpoints would be next."""
        try:
            yield
        except Exception as error:
            if self.writes_only_to_the_run and disk_fault(error):
                raise
            is_first, self.has_failed = not self.has_failed, True
            if is_first and not self._writer.is_lost:
                cause = masked(first_line(f"{type(error).__name__}: {error}"))
                note = f"{self._name} failed ({cause}) and may lack metrics; metrics.jsonl has all"
                logger.warning("%s", note)
                self._writer.add_notes(note)

    def _add_lines(self, lines: Iterable[Line]) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError


class TensorBoard(Tracker):
    def __init__(self, writer: RunWriter, first_step: int) -> None:
        super().__init__("TensorBoard", writer)
        self._folder = writer.folder.tensorboard
        self._events: EventFile | None = None
        with self.noting_errors():
            self._folder.mkdir(exist_ok=True)
            # As with the other files, a paused owner's open handle must lead nowhere.
            for file in self._own_files():
                writer.commit(shutil.copyfile(file, writer.scratch()), file)
            self._start_file(first_step, [], {})

    def replace_lines(self, lines: Iterable[Line]) -> None:
        if not self.has_failed:
            with self.noting_errors():
                self._close()
                outdated = self._own_files()
                self._start_file(0, lines, event_file.wall_times(outdated))
                for file in outdated:
                    self._writer.remove(file)

    def add_weights(self, weights: Iterable[tuple[str, np.ndarray]], step: int) -> None:
        if self._events and not self.has_failed:
            with self.noting_errors():
                for name, array in weights:
                    self._events.add_histogram(f"weights/{name}", array, step)
                    norm = float(np.linalg.norm(array.astype(np.float64).ravel()))
                    self._events.add_scalars({f"l2_norm/{name}": norm}, step)
                self._events.flush()

    def _add_lines(self, lines: Iterable[Line]) -> None:
        assert self._events
        for line in lines:
            self._events.add_scalars(_scalars(line), line["step"])
        self._events.flush()

    def _close(self) -> None:
        events, self._events = self._events, None
        if events:
            events.close()

    def _own_files(self) -> list[Path]:
        return list(self._folder.glob(event_file.OWN_FILES))

    def _start_file(self, first_step: int, lines: Iterable[Line], times: dict[int, float]) -> None:
        """A mounted bucket refuses writes to a file that was renamed while it was open."""
        writer = self._writer
        events = EventFile(scratch := writer.scratch(), first_step)
        try:
            for line in lines:
                events.add_scalars(_scalars(line), line["step"], times.get(line["step"]))
        finally:
            events.close()
        writer.commit(scratch, file := self._folder / event_file.new_name(writer.status.attempts))
        self._events = EventFile(file, None)
        # After a pause between those two lines, the file may be a successor's copy.
        self.has_failed = writer.is_lost


def _scalars(line: Line) -> dict[str, float]:
    return {
        name.replace("eval_", "eval/", 1) if name.startswith("eval_") else name: value
        for name, value in line.items()
        if name != "step"
    }
