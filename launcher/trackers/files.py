"""Writing a run's metrics to metrics.jsonl and status.json."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

from launcher.experiment.files import to_json
from launcher.experiment.metrics import Line
from launcher.experiment.mounts import publish
from launcher.experiment.run import RunWriter

STATUS_EVERY_SECONDS = 2.0

MetricsSink = Callable[[Line], None]


class MetricsFile:
    """Appends to metrics.jsonl, after dropping the steps that a resumed run will redo."""

    def __init__(self, writer: RunWriter, first_step: int) -> None:
        self._file = file = writer.folder.metrics_file
        self._stream = writer.open_to_append(file, _bytes_before(file, first_step))

    def __call__(self, line: Line) -> None:
        self._stream.write(to_json(line))

    def sync(self) -> None:
        """Write through to the disk, so that no checkpoint is ahead of the metrics."""
        os.fsync(self._stream.fileno())
        publish(self._file)

    def close(self) -> None:
        self._stream.close()


def _bytes_before(file: Path, step: int) -> int:
    size = 0
    if file.exists():
        with file.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") or _step_of(line) >= step:
                    break
                size += len(line)
    return size


def _step_of(line: bytes) -> int:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return -1  # a line that someone mangled stays, and so do the good ones after it


class StatusFile:
    """Keeps status.json fresh for those who watch from another shell."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._metrics = dict(writer.status.metrics)
        self._due = 0.0

    def __call__(self, line: Line) -> None:
        self._metrics |= line
        if time.monotonic() >= self._due:
            self.flush()
            self._due = time.monotonic() + STATUS_EVERY_SECONDS

    def flush(self) -> None:
        if (step := self._metrics.get("step")) is not None:
            done = max(int(step) + 1, self._writer.status.steps_done)
            self._writer.update(steps_done=done, metrics=dict(self._metrics))
