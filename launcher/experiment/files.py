"""Versioned JSON files, atomic writes, and reading the ends of logs."""

import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.errors import refuse_newer_format
from launcher.experiment.mounts import read_shared, retrying_stale

BLOCK_BYTES = 2**16


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_versioned(file: Path, newest_version: int) -> dict[str, Any]:
    """A versioned JSON file's content. Raises OSError or ValueError if missing or damaged."""
    record = json.loads(read_shared(file))
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise ValueError("it has no format_version")
    refuse_newer_format(file, record.pop("format_version"), newest_version)
    return record


@contextmanager
def replacing_file(file: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a scratch file, which then replaces `file` atomically. It needs no lease."""
    with _scratch_for(file) as scratch:
        scratch.touch(mode)
        yield scratch


def write_atomically(file: Path, text: str, mode: int = 0o666) -> None:
    with _scratch_for(file) as scratch:
        # Opened only once, since a bucket makes a second update wait.
        descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT, mode)
        with os.fdopen(descriptor, "w", encoding="utf-8") as stream:
            stream.write(text)


@contextmanager
def _scratch_for(file: Path) -> Iterator[Path]:
    scratch = file.with_name(f".{uuid.uuid4().hex}")
    try:
        yield scratch
        scratch.replace(file)
    finally:
        scratch.unlink(missing_ok=True)


class Tail:
    """Gives what was added to a file since the last call. The file need not exist yet."""

    def __init__(self, file: Path, offset: int = 0) -> None:
        self._file, self._offset = file, offset

    def new_bytes(self) -> bytes:
        def read() -> bytes:
            with self._file.open("rb") as stream:
                stream.seek(self._offset)
                return stream.read()

        try:
            added = retrying_stale(read)
        except FileNotFoundError:
            return b""
        self._offset += len(added)
        return added

    def new_lines(self) -> list[bytes]:
        """The complete new lines. One that is still being written is left for the next call."""
        *lines, unfinished = self.new_bytes().split(b"\n")
        self._offset -= len(unfinished)
        return lines


def start_of_last_lines(file: Path, count: int) -> int:
    """The offset at which the last `count` lines begin. The last one need not be finished."""
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        if count == 0:
            return size
        end = size - 1  # a newline at the very end starts no line
        while end > 0:
            start = stream.seek(max(end - BLOCK_BYTES, 0))
            block = stream.read(end - start)
            if (found := block.count(b"\n")) >= count:
                return start + len(block.rsplit(b"\n", count)[0]) + 1
            end, count = start, count - found
    return 0


def last_lines_text(file: Path, count: int | None) -> str:
    """A file's last lines: all if `count` is None, and none if the file is missing."""
    try:
        with file.open("rb") as stream:
            stream.seek(0 if count is None else start_of_last_lines(file, count))
            return stream.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
