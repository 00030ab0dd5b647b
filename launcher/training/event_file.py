"""A TensorBoard event file. The usual writer's thread dies on a full disk, and hangs the run."""

import time
from pathlib import Path
from typing import Any

import numpy as np

HISTOGRAM_BINS = 64


class EventFile:
    def __init__(self, folder: Path, first_step: int, attempt: int) -> None:
        """Readers drop what earlier attempts wrote from `first_step` on."""
        from tensorboardX import event_file_writer, summary
        from tensorboardX.proto import event_pb2

        self._summary, self._event = summary, event_pb2.Event
        folder.mkdir(parents=True, exist_ok=True)
        self._file = event_file_writer.EventsWriter(str(folder / "events"), f".{attempt:04d}")
        self._add(first_step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._add(step, summary=self._summary.scalar(tag, value))

    def add_histogram(self, tag: str, array: np.ndarray, step: int) -> None:
        """Of the finite values, if there are any."""
        wide = array.astype(np.float64)
        if (finite := wide[np.isfinite(wide)]).size:
            self._add(step, summary=self._summary.histogram(tag, finite, HISTOGRAM_BINS))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _add(self, step: int, **content: Any) -> None:
        self._file.write_event(self._event(wall_time=time.time(), step=step, **content))
