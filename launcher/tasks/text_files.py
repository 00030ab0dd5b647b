"""Reading users' text files as streams, compressed or not."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import zstandard

from launcher.errors import InputError

# A longer line comes in pieces, so that one endless line cannot fill the memory.
MAX_LINE_CHARACTERS = 1 << 16
HEAD_BYTES = 512


class _ZstdReader(io.RawIOBase):
    """Unlike the library's own reader, it raises an error if the last frame is cut short."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source, self._output = source, io.BytesIO()
        # `zstd --long=31`, which large dumps are made with, needs the largest window.
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame = self._decompressor.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._output.readinto(buffer)):
            data = self._frame.unused_data or self._source.read(io.DEFAULT_BUFFER_SIZE)
            if self._frame.eof:
                if not data:
                    break
                self._frame = self._decompressor.decompressobj()
            elif not data:
                raise EOFError("it ends inside a zstd frame")
            self._output = io.BytesIO(self._frame.decompress(data))
        return count


# Files are told apart by their first bytes, since names mislead.
DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _ZstdReader,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
UNREADABLE = {
    rb"PK\x03\x04": "a zip archive or an Office file; unpack it, or save it as CSV",
    rb"(?s).{257}ustar[\0 ]": "a tar archive; unpack it",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive; unpack it",
    rb"\x04\x22\x4d\x18": "compressed with LZ4; unpack it, or use gzip or zstd",
    rb"\xff\x06\0\0sNaPpY": "compressed with Snappy; unpack it, or use gzip or zstd",
    rb"ARROW1|\xff\xff\xff\xff": "in Arrow's format; save it as Parquet or JSONL",
    rb"PAR1\x15": "Parquet, which only a corpus may be, with no compression around it; convert it",
    rb"\x5d\0\0|\x1f\x9d|\x89LZO": "compressed in an older format; unpack it, or use gzip or zstd",
    rb"version https://git-lfs": "only a Git LFS pointer; run git lfs pull",
    rb"%PDF-": "a PDF; save its text",
}


@contextmanager
def open_bytes(file: Path) -> Iterator[IO[bytes]]:
    """A file's content, without any gzip, zstd, bzip2 or xz compression around it."""
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.open("rb"))
            if decompressor := _lookup(DECOMPRESSORS, stream):
                stream = stack.enter_context(io.BufferedReader(decompressor(stream)))
            if _lookup(DECOMPRESSORS, stream):
                raise InputError(f"{file}: is compressed twice; unpack it once")
            if file.suffix.lower() == ".br":  # the format has no mark of its own
                raise InputError(f"{file}: is compressed with Brotli; unpack it, or use gzip")
            if kind := _lookup(UNREADABLE, stream):
                raise InputError(f"{file}: is {kind}")
            yield stream
    except (EOFError, OSError, lzma.LZMAError, zlib.error, zstandard.ZstdError) as error:
        if getattr(error, "errno", None):  # the disk's error, and not a decompressor's
            raise
        raise InputError(
            f"{file}: is a compressed file that is damaged or cut short ({error}); fetch it again"
        ) from None


def _lookup(table: dict[bytes, Any], stream: io.BufferedReader) -> Any:
    head = stream.peek(HEAD_BYTES)
    return next((value for magic, value in table.items() if re.match(magic, head)), None)


def read_lines(
    file: Path, other_way_out: str = "", max_length: int = MAX_LINE_CHARACTERS
) -> Iterator[str]:
    """The lines of a UTF-8 file, each with its newline. One past `max_length` comes in pieces."""
    with open_bytes(file) as content:
        stream = io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape")
        number = 1
        while line := stream.readline(max_length):
            if "\0" in line or not is_unicode(line):
                raise InputError(
                    f"{file}, line {number}: is not UTF-8 text; save it as UTF-8{other_way_out}"
                )
            yield line
            number += line.endswith("\n")


def is_unicode(text: str) -> bool:
    """False for text with half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
