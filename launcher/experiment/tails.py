"""Reading the end of a log without reading the rest."""

import os
from pathlib import Path

BLOCK_BYTES = 2**16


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
    """All of the file if `count` is None, and nothing if it is missing."""
    try:
        with file.open("rb") as stream:
            stream.seek(0 if count is None else start_of_last_lines(file, count))
            return stream.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
