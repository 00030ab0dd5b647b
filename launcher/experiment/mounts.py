"""Reading and appending to files that several hosts share, on NFS or a mounted bucket.

Both kinds of mount cache what they know of a file, and fail a read with ESTALE if the file is
replaced meanwhile. A bucket also shows a file to other hosts only when it is closed, and takes
about one update a second for each file.
"""

import contextlib
import errno
import functools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO, TypeVar

import psutil

Value = TypeVar("Value")

MAX_STALE_READS = 8
PUBLISH_EVERY_SECONDS = 5.0

_growing: dict[TextIO, Path] = {}


def is_on_bucket(path: Path) -> bool:
    """Any FUSE mount counts, since Kubernetes' drivers do not say which kind theirs are."""
    kinds = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    real = path.resolve()
    kind = next((kinds[str(each)] for each in (real, *real.parents) if str(each) in kinds), "")
    return kind.partition(".")[0] == "fuse"


def list_afresh(folder: Path) -> list[str]:
    """The names in a folder, if it exists. This also renews what a mount has cached of them."""
    try:
        return retrying_stale(lambda: os.listdir(folder))  # noqa: PTH208 (names are far cheaper)
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_listed(file: Path) -> bool:
    """Whether a file exists now, whatever a mount has cached."""
    return file.name in list_afresh(file.parent)


def read_shared(file: Path) -> bytes:
    """The content of a file that another host may have changed, or may be replacing now."""
    return read_with_time(file)[0]


def read_with_time(file: Path) -> tuple[bytes, float]:
    """As `read_shared`, with the time of the last change."""

    def read() -> tuple[bytes, float]:
        if not is_listed(file):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(file))
        with file.open("rb") as stream:  # opening makes NFS fetch fresh attributes
            return stream.read(), os.fstat(stream.fileno()).st_mtime

    return retrying_stale(read)


def retrying_stale(read: Callable[[], Value]) -> Value:
    """Call `read` again while the file that it opens is replaced under it."""
    for tries in range(MAX_STALE_READS - 1):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(0.01 * tries**2)
    return read()


def open_growing(file: Path) -> TextIO:
    """Open a log to append to. Other hosts see its new lines within a few seconds."""
    stream = file.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
    if is_on_bucket(file):
        _growing[stream] = file.absolute()
        _start_publishing()
    return stream


def publish(file: Path) -> None:
    """Have a bucket store what was written to an open file. It may not do so at an fsync."""
    os.close(os.open(file, os.O_WRONLY | os.O_APPEND))


@functools.cache
def _start_publishing() -> None:
    def keep_publishing() -> None:
        while True:
            time.sleep(PUBLISH_EVERY_SECONDS)
            for stream, file in _growing.copy().items():
                if stream.closed:
                    del _growing[stream]
                else:
                    with contextlib.suppress(OSError):  # its writer will meet the same error
                        publish(file)

    threading.Thread(target=keep_publishing, name="publishing", daemon=True).start()
