"""Reading users' text files."""

from collections.abc import Iterator
from pathlib import Path

from launcher.errors import InputError

# A longer line comes in pieces, so that one endless line cannot fill the memory.
LONGEST_LINE = 1 << 16


def read_lines(file: Path, other_way_out: str = "") -> Iterator[str]:
    """The lines of a UTF-8 file, each with its newline."""
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        number = 1
        while line := stream.readline(LONGEST_LINE):
            try:
                line.encode()
                is_text = "\0" not in line
            except UnicodeEncodeError:
                is_text = False
            if not is_text:
                raise InputError(
                    f"{file}, line {number}: is not UTF-8 text; save it as UTF-8{other_way_out}"
                )
            yield line
            number += line.endswith("\n")
