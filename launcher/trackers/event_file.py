"""A TensorBoard event file.

tensorboardX makes the histograms but is not the writer: its thread dies on a full disk and hangs
the run, and its checksums, in pure Python, cost several times as much as all the rest.
The libraries are imported late, since every command loads this module.
"""

import functools
import re
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from launcher.experiment.mounts import open_growing

if TYPE_CHECKING:
    import numpy as np

HISTOGRAM_BINS = 64
# The launcher's own files end with the attempt's number. A script may put others beside them.
OWN_FILES = "events.out.tfevents.*.[0-9][0-9][0-9][0-9]"

LENGTH, CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def new_name(attempt: int) -> str:
    """A name for an event file that sorts after the earlier ones, as readers need."""
    return f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{attempt:04d}"


class EventFile:
    """Appends events to a file. They are buffered until `flush`."""

    def __init__(self, file: Path, first_step: int | None) -> None:
        """Readers drop what earlier files hold from `first_step` on. None continues this file."""
        from launcher.trackers.event_message import SESSION_START, Event

        self._event = Event
        self._file, self._records = open_growing(file), bytearray()
        if first_step is not None:
            self._add(0, file_version="brain.Event:2")
            self._add(first_step, session_log={"status": SESSION_START})

    def add_scalars(
        self, scalars: Mapping[str, float], step: int, wall_time: float | None = None
    ) -> None:
        event = self._event(wall_time=wall_time or time.time(), step=step)
        add = event.summary.value.add
        for name, value in scalars.items():
            add(tag=_tag(name), simple_value=float(value))
        self._records += _record(event.SerializeToString())

    def add_histogram(self, name: str, array: "np.ndarray", step: int) -> None:
        """Add a histogram of the finite values, if there are any."""
        import numpy as np
        from tensorboardX.summary import histogram

        wide = array.astype(np.float64)
        if (finite := wide[np.isfinite(wide)]).size:
            event = self._event(wall_time=time.time(), step=step)
            summary = histogram(_tag(name), finite, HISTOGRAM_BINS)
            event.summary.MergeFromString(summary.SerializeToString())
            self._records += _record(event.SerializeToString())

    def flush(self) -> None:
        records, self._records = self._records, bytearray()
        if records:
            self._file.buffer.write(records)
            self._file.flush()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._file.close()

    def _add(self, step: int, **content: Any) -> None:
        event = self._event(wall_time=time.time(), step=step, **content)
        self._records += _record(event.SerializeToString())


def wall_times(files: Iterable[Path]) -> dict[int, float]:
    """When each step was last written to these event files."""
    times: dict[int, float] = {}
    for file in sorted(files):
        with file.open("rb") as stream:
            times |= {x.step: x.wall_time for x in read_events(stream) if x.HasField("summary")}
    return times


def read_events(stream: BinaryIO) -> Iterator[Any]:
    """The events from here on, up to one that is half written."""
    from launcher.trackers.event_message import Event

    while (length := stream.read(LENGTH.size)) and stream.read(CHECKSUM.size) == _checksum(length):
        body = stream.read(LENGTH.unpack(length)[0])
        if stream.read(CHECKSUM.size) != _checksum(body):
            return
        yield Event.FromString(body)


@functools.cache
def _tag(name: str) -> str:
    return re.sub(r"[^-/\w.]", "_", name).lstrip("/")


def _record(body: bytes) -> bytes:
    """An event framed as a TFRecord."""
    length = LENGTH.pack(len(body))
    return length + _checksum(length) + body + _checksum(body)


def _checksum(content: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(content)
    return CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
