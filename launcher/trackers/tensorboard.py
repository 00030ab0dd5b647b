"""TensorBoard as a tracker: event files in the run's own folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from launcher.experiment.metrics import Line
from launcher.experiment.run import Status
from launcher.trackers import event_file
from launcher.trackers.event_file import EventFile
from launcher.trackers.tracker import Tracker, Weights


class TensorBoard(Tracker):
    title = "TensorBoard"
    key_type, key_default = bool, True
    key_help = "Write the metrics for TensorBoard too."
    writes_only_to_the_run = True

    _events: EventFile | None = None

    def start(self, first_step: int) -> None:
        writer = self.run.writer
        writer.folder.tensorboard.mkdir(exist_ok=True)
        # Copies replace the files, so that a paused earlier owner's open handle leads nowhere.
        for file in self._own_files():
            writer.commit(shutil.copyfile(file, writer.scratch()), file)
        self._start_file(first_step, [], {})

    def add_lines(self, lines: Sequence[Line]) -> None:
        if self._events:
            for line in lines:
                self._events.add_scalars(_scalars(line), line["step"])
            self._events.flush()

    def replace_lines(self, lines: Sequence[Line]) -> None:
        self._close_file()
        outdated = self._own_files()
        self._start_file(0, lines, event_file.wall_times(outdated))
        for file in outdated:
            self.run.writer.remove(file)

    def add_weights(self, weights: Weights, step: int) -> None:
        import numpy as np

        if self._events:
            for name, array in weights:
                self._events.add_histogram(f"weights/{name}", array, step)
                norm = float(np.linalg.norm(array.astype(np.float64).ravel()))
                self._events.add_scalars({f"l2_norm/{name}": norm}, step)
            self._events.flush()

    def close(self, status: Status) -> None:
        self._close_file()

    def _close_file(self) -> None:
        events, self._events = self._events, None
        if events:
            events.close()

    def _own_files(self) -> list[Path]:
        return list(self.run.writer.folder.tensorboard.glob(event_file.OWN_FILES))

    def _start_file(self, first_step: int, lines: Sequence[Line], times: dict[int, float]) -> None:
        """A mounted bucket refuses writes to a file that was renamed while it was open."""
        writer = self.run.writer
        events = EventFile(scratch := writer.scratch(), first_step)
        try:
            for line in lines:
                events.add_scalars(_scalars(line), line["step"], times.get(line["step"]))
        finally:
            events.close()
        file = writer.folder.tensorboard / event_file.new_name(writer.status.attempts)
        writer.commit(scratch, file)
        self._events = EventFile(file, None)
        if writer.is_lost:  # after a pause between those two lines, it may be a successor's copy
            self._close_file()


def _scalars(line: Line) -> dict[str, float]:
    return {
        name.replace("eval_", "eval/", 1) if name.startswith("eval_") else name: value
        for name, value in line.items()
        if name != "step"
    }
