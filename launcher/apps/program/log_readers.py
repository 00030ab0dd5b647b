"""Following a TensorBoard event file or a CSV log while a program writes it."""

import csv
import io
import itertools
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import InputError
from launcher.trackers.event_file import read_events

# A step, and the values that were logged at it.
Row = tuple[int, dict[str, float]]

EVENTS_PER_READ = 5_000
COMPARED_BYTES = 2**12
STEP_COLUMNS = ("step", "global_step", "iteration", "epoch")
# TensorFlow's numbers for the types of a scalar: float, double, int32 and int64.
SCALAR_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q"}


class EventReader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.position = 0

    def skip(self) -> None:
        self.position = self._file.stat().st_size

    def new_rows(self, is_complete: bool = False) -> list[Row]:
        rows: list[Row] = []
        if self._file.stat().st_size <= self.position:
            return rows
        with self._file.open("rb") as stream:
            stream.seek(self.position)
            for event in itertools.islice(read_events(stream), EVENTS_PER_READ):
                self.position = stream.tell()
                # PyTorch writes an event for each value.
                for name, value in _scalars(event.summary) if event.step >= 0 else ():
                    if not rows or rows[-1][0] != event.step or name in rows[-1][1]:
                        rows.append((event.step, {}))
                    rows[-1][1][name] = value
        return rows


def _scalars(summary: Any) -> Iterator[tuple[str, float]]:
    for value in summary.value:
        tensor, plugin = value.tensor, value.metadata.plugin_data.plugin_name
        if value.HasField("simple_value"):
            if (value.tag, value.simple_value) != ("hp_metric", -1):  # Lightning's placeholder
                yield value.tag, value.simple_value
        elif plugin in ("", "scalars") and tensor.dtype in SCALAR_FORMATS:
            packed = struct.iter_unpack(SCALAR_FORMATS[tensor.dtype], tensor.tensor_content)
            listed = [*tensor.float_val, *tensor.double_val, *tensor.int_val, *tensor.int64_val]
            if len(numbers := [*listed, *itertools.chain(*packed)]) == 1:
                yield value.tag, float(numbers[0])


class CsvReader:
    """Lightning writes the whole file anew when a column appears. Only new rows are returned."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._hashes: list[int] = []  # of the rows that were returned
        self._stamp: object = None
        self._rows_read = 0
        self.position = 0
        self._rewind()

    def skip(self) -> None:
        with suppress(InputError):
            self.new_rows()

    def new_rows(self, is_complete: bool = False) -> list[Row]:
        """Until `is_complete`, a last line without an end may be half written."""
        stat = self._file.stat()
        before, self._stamp = self._stamp, (stat.st_size, stat.st_mtime_ns, is_complete)
        new = []
        for row in self._parse(self._read(is_complete)) if self._stamp != before else ():
            index, self._rows_read = self._rows_read, self._rows_read + 1
            if self._hashes[index : index + 1] != [digest := hash(repr(row))]:
                self._hashes[index:] = [digest]
                new.append(row)
        return new

    def _rewind(self) -> None:
        self._offset: int = 0
        self._rows_read = 0
        self._head = self._tail = b""  # the two ends of what was read
        self._columns: list[str] = []
        self._step_column = ""

    def _read(self, is_complete: bool) -> str:
        """The lines that follow those that were read."""
        with self._file.open("rb") as stream:
            head = stream.read(len(self._head))
            stream.seek(self._offset - len(self._tail))
            if (head, stream.read(len(self._tail))) != (self._head, self._tail):
                self._rewind()
                stream.seek(0)
            content = stream.read()
        content = content if is_complete else content[: content.rfind(b"\n") + 1]
        self._offset += len(content)
        self.position += len(content)
        self._head += content[: COMPARED_BYTES - len(self._head)]
        self._tail = (self._tail + content)[-COMPARED_BYTES:]
        return content.decode("utf-8-sig", errors="replace")

    def _parse(self, text: str) -> Iterator[Row]:
        has_numbers = False
        for cells in _cells_by_line(text):
            cells = [cell.strip() for cell in cells]
            names = {cell.lower(): cell for cell in cells}
            step_column = next((names[x] for x in STEP_COLUMNS if x in names), None)
            if step_column and not any(_numbers(cells, cells)):
                self._columns, self._step_column = cells, step_column
                continue
            numbers = dict(_numbers(self._columns, cells))
            has_numbers |= bool(cells) and cells[0][:1].isdecimal()
            if (step := numbers.pop(self._step_column, -1)) >= 0 and step % 1 == 0:
                yield int(step), dict(sorted(numbers.items()))
        if has_numbers and not self._columns:
            known = ", ".join(STEP_COLUMNS)
            raise InputError(
                f"has no heading with one of the columns {known}; add one, with commas between"
            )


def _cells_by_line(text: str) -> Iterator[list[str]]:
    """A line that is no CSV, as one with a very long text, is passed over."""
    lines = csv.reader(io.StringIO(text, newline=""))
    while True:
        with suppress(csv.Error):
            yield from lines
            return


def _numbers(columns: list[str], cells: list[str]) -> Iterator[tuple[str, float]]:
    for name, cell in zip(columns, cells, strict=False):
        with suppress(ValueError):
            if name and cell:
                yield name, float(cell)
