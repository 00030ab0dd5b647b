"""A file that others read while a run appends to it, also from other machines."""

import os
import threading
from contextlib import suppress
from typing import IO, Any

# A mounted bucket shows an open file only once it is synced, and takes one update a second.
SYNC_DELAY_SECONDS = 5.0


class LiveFile:
    """What is written shows on this machine at once, and elsewhere within a few seconds."""

    def __init__(self, stream: IO[Any]) -> None:
        self._stream = stream
        self._timer: threading.Timer | None = None
        self._syncing = threading.Lock()

    def write(self, content: str | bytes) -> None:
        self._stream.write(content)
        self._stream.flush()
        if self._timer is None:
            self._timer = timer = threading.Timer(SYNC_DELAY_SECONDS, self._sync_in_background)
            timer.daemon = True
            timer.start()

    def sync(self) -> None:
        with self._syncing:
            self._cancel_timer()
            os.fsync(self._stream.fileno())

    def close(self) -> None:
        with self._syncing:
            self._cancel_timer()
            self._stream.close()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _sync_in_background(self) -> None:
        # The file may just have been closed. A lasting fault shows at the next write or sync.
        with suppress(OSError, ValueError):
            self.sync()
