"""Passing a program's metrics on to metrics.jsonl, status.json and the trackers."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from launcher.apps.program.log_files import LogFiles
from launcher.apps.program.metric_history import MetricHistory
from launcher.experiment.files import to_json
from launcher.experiment.metrics import Line, parse_lines
from launcher.experiment.run import RunWriter
from launcher.trackers.files import STATUS_EVERY_SECONDS, MetricsFile
from launcher.trackers.tracker import Trackers

logger = logging.getLogger(__name__)

BYTES_PER_READ = 2**19
COMPARED_BYTES = 2**15
MAX_STEP = 2**63 - 2
# Of the time, what may go into writing the files anew for a script that keeps repeating steps.
MAX_REWRITE_TIME_FRACTION = 0.1

# A step, its values, and whether they replace a line that the program had written before.
Report = tuple[int, dict[str, float], bool]


class ProgramMetrics:
    """Records what a program reports, or with `reads_logs`, what its own loggers write.

    It reports to `inbox`, a file inside the lease, so a superseded program spoils nothing.
    """

    def __init__(
        self, writer: RunWriter | None, trackers: Trackers, reads_logs: bool = False
    ) -> None:
        self._writer, self._trackers = writer, trackers
        self.inbox = writer.busy_scratch() if writer else Path(os.devnull)
        self._reader = InboxReader(self.inbox)
        self._history = MetricHistory(self._stored_lines)
        self._file: MetricsFile | None = None
        self._steps: dict[int, int] = {}  # those given to lines without one, by line number
        self._lines_seen = 0
        self._warned_of: set[str] = set()
        self._is_status_outdated = False
        self._status_due = self._rewrite_due = 0.0
        self._logs: LogFiles | None = None
        if writer and reads_logs:
            self._logs = LogFiles(writer.folder, self._history.last_steps, writer.add_notes)
        self.final_values: dict[str, float] = {}  # recorded at the last step, on closing

    @property
    def has_reported(self) -> bool:
        return self._file is not None

    @property
    def has_diverged(self) -> bool:
        return self.has_reported and not math.isfinite(self._history.last_values.get("loss", 0))

    def read(self) -> bool:
        """Record the program's new lines, and return whether there were any."""
        has_lines = self._take_lines(is_complete=False) | self._take_logs(is_complete=False)
        self._update_files(time.monotonic())
        return has_lines

    def pass_over(self, pids: Collection[int]) -> None:
        """Leave out the logs of these processes, which are other ranks than 0."""
        if self._logs:
            self._logs.other_ranks = pids

    def close(self) -> None:
        try:
            if self._writer and not self._writer.is_lost:
                self._reader.rewind()  # a change in the middle of a long file shows only now
                while self._take_lines(is_complete=True) or self._reader.has_more:
                    self._writer.note_progress()
                while self._take_logs(is_complete=True):
                    self._writer.note_progress()
                self._history.finish()
                self._record([(max(self._history.last_step, 0), self.final_values, False)])
                self._update_files(math.inf)
        finally:
            if self._file:
                self._file.close()

    def _take_lines(self, is_complete: bool) -> bool:
        if texts := self._reader.new_lines(is_complete):
            self._logs = None  # its own reports may use the same names for other steps
        self._record(self._reports_in(texts))
        return bool(texts)

    def _take_logs(self, is_complete: bool) -> bool:
        if self._logs is None:
            return False
        self._record((step, values, False) for step, values in self._logs.new_rows(is_complete))
        return self._logs.has_grown

    def _reports_in(self, texts: Iterable[tuple[int, bytes]]) -> Iterator[Report]:
        for number, text in texts:
            if number == 1:
                self._steps.clear()  # nothing is left of the earlier content
            is_rewritten = number <= self._lines_seen
            self._lines_seen = max(number, self._lines_seen)
            try:
                step, values = self._parse(text) if text else (None, {})
            except (ValueError, OverflowError) as error:
                self._warn("", f"metrics line {number} was left out: {error}")
                continue
            if step is None and values:
                step = self._steps.setdefault(number, self._history.next_step(values))
            yield step or 0, values, is_rewritten

    def _record(self, reports: Iterable[Report]) -> None:
        lines = []
        for step, values, is_rewritten in reports:
            if values:
                file = self._file or self._open_files()
                self._is_status_outdated = True
                if len(line := self._history.add(step, values, is_rewritten)) > 1:
                    file(line)
                    lines.append(line)
        if lines:
            self._trackers.add_lines(lines)

    def _parse(self, text: bytes) -> tuple[int | None, dict[str, float]]:
        line = json.loads(text)
        if not isinstance(line, dict):
            raise ValueError("it is no object")
        step = line.get("step", 0)
        if type(step) not in (int, float) or not 0 <= step <= MAX_STEP or step % 1 != 0:
            raise ValueError(f"its step is {step!r}")
        step = int(line.pop("step")) if "step" in line else None
        values = {}
        for name, value in line.items():
            if isinstance(value, int | float | None):
                values[name] = math.nan if value is None else float(value)
            else:
                self._warn(name, f"the metric {name} was left out where it is {value!r:.40}")
        return step, values

    def _warn(self, subject: str, warning: str) -> None:
        """Warn of a bad report, once per subject. It is also a note, as a sweep shows no logs."""
        if self._writer and subject not in self._warned_of:
            self._warned_of.add(subject)
            note = f'{warning}; write JSON objects of numbers, as in {{"step": 0, "loss": 1.5}}'
            logger.warning("%s", note)
            self._writer.add_notes(note)

    def _stored_lines(self) -> Iterator[Line]:
        if self._writer:
            with suppress(FileNotFoundError), self._writer.folder.metrics_file.open("rb") as texts:
                yield from parse_lines(text for text in texts if text.endswith(b"\n"))

    def _open_files(self) -> MetricsFile:
        assert self._writer
        self._file = MetricsFile(self._writer, sys.maxsize)
        self._trackers.start(self._history.last_step + 1)
        return self._file

    def _update_files(self, now: float) -> None:
        writer, history = self._writer, self._history
        if not (writer and self._file):
            return
        if history.is_changed and now >= self._rewrite_due:
            started, lines = time.monotonic(), history.lines()
            self._file.close()
            writer.write(writer.folder.metrics_file, "".join(map(to_json, lines)))
            self._file = MetricsFile(writer, sys.maxsize)
            self._trackers.replace_lines(lines)
            history.is_changed, self._is_status_outdated = False, True
            pause = (time.monotonic() - started) / MAX_REWRITE_TIME_FRACTION
            self._rewrite_due = now + max(pause, STATUS_EVERY_SECONDS)
        if self._is_status_outdated and now >= self._status_due:
            step = history.last_step
            writer.update(steps_done=step + 1, metrics={"step": step, **history.last_values})
            self._is_status_outdated, self._status_due = False, now + STATUS_EVERY_SECONDS


class InboxReader:
    """Follows a file that a script may append to, write anew or replace.

    A file that was written anew is read again, from its first line that differs.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._hashes: list[int] = []  # of the lines that were handed out
        self._inode = 0
        self.has_more = False
        self.rewind()

    def rewind(self) -> None:
        self._offset = self._lines_read = 0
        self._head = self._tail = b""  # the two ends of what was read

    def new_lines(self, is_complete: bool) -> list[tuple[int, bytes]]:
        """The new lines and their numbers. Until `is_complete`, the last may be half written."""
        texts, new = self._read(), []
        for number, raw in enumerate(texts, self._lines_read + 1):
            text = raw.strip(b" \t\r\n\0")  # a writer leaves zeros if another truncates the file
            if not (raw.endswith(b"\n") or is_complete or _is_json(text)):
                break
            if self._hashes[number - 1 : number] != [hash(text)]:
                self._hashes[number - 1 :] = [hash(text)]
                new.append((number, text))
        finished = [text for text in texts if text.endswith(b"\n")]
        content = b"".join(finished)
        self._offset += len(content)
        self._lines_read += len(finished)
        self._head += content[: COMPARED_BYTES - len(self._head)]
        self._tail = (self._tail + content)[-COMPARED_BYTES:]
        self.has_more = bool(finished)
        return new

    def _read(self) -> list[bytes]:
        with suppress(FileNotFoundError, NotADirectoryError), self._file.open("rb") as stream:
            stream.seek(self._offset)
            texts = stream.readlines(BYTES_PER_READ)
            # Compared after the read, so that a rewrite during it is noticed too.
            descriptor, head, tail = stream.fileno(), self._head, self._tail
            inode, self._inode = self._inode, os.fstat(descriptor).st_ino
            if self._offset == 0 or (
                inode == self._inode
                and os.pread(descriptor, len(head), 0) == head
                and os.pread(descriptor, len(tail), self._offset - len(tail)) == tail
            ):
                return texts
            self.rewind()
            return self._read()
        return []


def _is_json(text: bytes) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
