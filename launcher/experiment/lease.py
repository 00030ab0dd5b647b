"""One writer per folder, on a shared file system that may have no working `flock`.

Each owner in turn gets the next numbered directory, by a rename that only one can win. It keeps
a heartbeat there, and builds every file there before renaming it into place. A successor swaps
that directory for a plain file, so an owner that wakes from a pause can commit nothing: it has
nowhere to rename from, and cannot make the directory again.
"""

import contextlib
import json
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Self

import psutil

OWNER_FILE = "owner.json"
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Owner:
    host: str
    pid: int
    started: float
    timeout_seconds: float

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def has_died(self) -> bool:
        """Only its own host can tell; elsewhere we wait for the heartbeat to stop."""
        if self.host != socket.gethostname():
            return False
        try:
            process = psutil.Process(self.pid)
            is_another = abs(_start_time(process) - self.started) > 1
            return is_another or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


def _start_time(process: psutil.Process) -> float:
    # Counted from the boot, which a change of the clock does not move.
    return process.create_time() - psutil.boot_time()


class LeaseHeld(Exception):
    def __init__(self, owner: Owner) -> None:
        super().__init__(str(owner))
        self.owner = owner


def live_owner(directory: Path) -> Owner | None:
    return _live_owner(directory / str(_last_turn(directory)))


def _last_turn(directory: Path) -> int:
    return max((int(entry.name) for entry in directory.glob("[0-9]*")), default=0)


def _live_owner(turn: Path) -> Owner | None:
    try:
        # Opening the file makes NFS fetch fresh attributes.
        with (turn / OWNER_FILE).open() as file:
            owner = Owner(**json.load(file))
            silence = time.time() - os.fstat(file.fileno()).st_mtime
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return None if silence > owner.timeout_seconds or owner.has_died() else owner


class Lease:
    """The right to write. Raises `LeaseHeld` while a live owner has it."""

    def __init__(self, directory: Path, timeout_seconds: float) -> None:
        owner = Owner(
            socket.gethostname(), os.getpid(), _start_time(psutil.Process()), timeout_seconds
        )
        self._turn = _take_next_turn(directory, owner)
        for earlier in directory.glob("[0-9]*"):
            if int(earlier.name) < int(self._turn.name):
                _fence(earlier)
        self._released = threading.Event()
        threading.Thread(target=self._beat, args=(timeout_seconds / 5,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        self._released.set()
        _fence(self._turn)

    @property
    def is_lost(self) -> bool:
        return not self._turn.is_dir()

    def scratch(self) -> Path:
        """A fresh path at which to build a file or folder, before `commit`."""
        return self._turn / uuid.uuid4().hex

    def commit(self, scratch: Path, target: Path) -> None:
        scratch.replace(target)

    def remove(self, target: Path) -> None:
        grave = target.rename(self.scratch())
        if grave.is_dir():
            shutil.rmtree(grave)

    def write(self, target: Path, content: str | bytes) -> None:
        scratch = self.scratch()
        with scratch.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        self.commit(scratch, target)

    def open_to_append(self, target: Path, keep_bytes: int | None = None) -> IO[str]:
        """Continue a copy of the file, so that an earlier owner's open handle leads nowhere."""
        scratch = self.scratch()
        if target.exists():
            shutil.copyfile(target, scratch)
        file = scratch.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        if keep_bytes is not None:
            file.truncate(keep_bytes)
        self.commit(scratch, target)
        return file

    def _beat(self, interval_seconds: float) -> None:
        while not self._released.wait(interval_seconds):
            # A hiccup of the file system is no reason to fall silent for good.
            with contextlib.suppress(OSError):
                os.utime(self._turn / OWNER_FILE)


def wait_for_lease(
    directory: Path, timeout_seconds: float, announce: Callable[[Owner], None] | None = None
) -> Lease:
    while True:
        try:
            return Lease(directory, timeout_seconds)
        except LeaseHeld as held:
            if announce:
                announce(held.owner)
            announce = None
            time.sleep(POLL_SECONDS)


def _take_next_turn(directory: Path, owner: Owner) -> Path:
    while True:
        last = _last_turn(directory)
        if rival := _live_owner(directory / str(last)):
            raise LeaseHeld(rival)
        candidate = directory / f"new-{uuid.uuid4().hex}"
        candidate.mkdir(parents=True)
        (candidate / OWNER_FILE).write_text(json.dumps(asdict(owner)))
        try:
            return candidate.rename(directory / str(last + 1))
        except OSError:
            shutil.rmtree(candidate)
            if _last_turn(directory) == last:
                raise


def _fence(turn: Path) -> None:
    # The old owner's libraries may make the directory anew between the two steps.
    while not turn.is_file():
        grave = turn.with_name(f"old-{uuid.uuid4().hex}")
        with contextlib.suppress(FileNotFoundError):
            turn.rename(grave)
        with contextlib.suppress(FileExistsError, IsADirectoryError):
            turn.touch(exist_ok=False)
        shutil.rmtree(grave, ignore_errors=True)
