"""One writer per folder, on a shared file system that may have no working `flock`.

Each owner in turn gets the next numbered directory, by a rename that only one can win. It keeps
a heartbeat there, and builds every file there before renaming it into place. A successor swaps
that directory for a plain file, so an owner that wakes from a pause can commit nothing: it has
nowhere to rename from, and cannot make the directory again.

An owner also leaves a token in its directory, a file of a name that no other has. By that it tells
its own directory from one of the same path, in a folder that was deleted and made again.
"""

import contextlib
import errno
import json
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, TextIO

import psutil

from launcher.experiment.mounts import (
    is_listed,
    is_on_bucket,
    list_afresh,
    open_growing,
    read_with_time,
)

OWNER_FILE = "owner.json"
POLL_SECONDS = 0.1
MAX_REMADE_FOLDERS = 4  # from a run's lease up to its experiment


@dataclass(frozen=True)
class Owner:
    host: str
    pid: int
    started: float
    timeout_seconds: float
    process_table: str | None = None  # the one in which its pid means it, if that is known

    @classmethod
    def this_process(cls, timeout_seconds: float) -> Self:
        table = _process_table()
        started = _start_time(psutil.Process()) if table else 0.0
        return cls(socket.gethostname(), os.getpid(), started, timeout_seconds, table)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def has_died(self) -> bool:
        """Whether the process is known to be gone. Other hosts wait for its heartbeat to stop."""
        is_in_view = self.process_table is not None and self.process_table == _process_table()
        if self.host != socket.gethostname() or not is_in_view:
            return False
        try:
            process = psutil.Process(self.pid)
            is_another = abs(_start_time(process) - self.started) > 1
            return is_another or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


def _process_table() -> str | None:
    """Names the processes that this one can see, which a host name does not.

    A container may have the host's name and pids of its own, and /proc may hide other users'.
    """
    if sys.platform != "linux":
        return sys.platform
    try:
        if Path("/proc/self").readlink().name != str(os.getpid()):
            return None  # this /proc is another namespace's
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    except OSError:
        return None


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
        content, last_beat = read_with_time(turn / OWNER_FILE)
        owner, silence = Owner(**json.loads(content)), time.time() - last_beat
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return None if silence > owner.timeout_seconds or owner.has_died() else owner


class Lease:
    """The right to write. Raises `LeaseHeld` while a live owner has it."""

    def __init__(self, directory: Path, timeout_seconds: float) -> None:
        directory.mkdir(exist_ok=True)  # and no parent, which may have been deleted on purpose
        token = f"token-{uuid.uuid4().hex}"
        self._turn = _take_next_turn(directory, Owner.this_process(timeout_seconds), token)
        self.token_file = self._turn / token  # it exists for as long as the lease is held
        self.heartbeat_file = self._turn / OWNER_FILE  # its time is that of the last beat
        for earlier in _open_turns(directory):
            if int(earlier.name) < int(self._turn.name):
                _fence(earlier)
        self._local_folder: tempfile.TemporaryDirectory[str] | None = None
        self._has_ended = threading.Event()
        threading.Thread(target=self._beat, args=(timeout_seconds / 5,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        self._has_ended.set()
        if self._local_folder:
            self._local_folder.cleanup()
        if is_listed(self.token_file):
            _fence(self._turn)
        elif self._turn.is_dir() and not is_listed(self.heartbeat_file):
            # The folder was deleted, and a library that was writing in it has made it anew.
            shutil.rmtree(self._turn, ignore_errors=True)
            with contextlib.suppress(OSError):
                for folder in self._turn.parents[:MAX_REMADE_FOLDERS]:
                    folder.rmdir()

    @property
    def is_lost(self) -> bool:
        """Whether another owner has taken over, or the folder has been deleted."""
        return self._has_ended.is_set() or not self.token_file.exists()

    def scratch(self) -> Path:
        """A fresh path at which to build a file or folder, before `commit`."""
        return self._turn / uuid.uuid4().hex

    def busy_scratch(self) -> Path:
        """A fresh path for a file that changes too often for a bucket, and is never committed."""
        if not is_on_bucket(self._turn):
            return self.scratch()
        self._local_folder = self._local_folder or tempfile.TemporaryDirectory(prefix="launcher-")
        return Path(self._local_folder.name, uuid.uuid4().hex)

    def commit(self, scratch: Path, target: Path) -> None:
        self._require_held()
        scratch.replace(target)

    def remove(self, target: Path) -> None:
        self._require_held()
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

    def open_to_append(self, target: Path, keep_bytes: int | None = None) -> TextIO:
        """Continue a copy of the file, so that an earlier owner's open handle leads nowhere."""
        scratch = self.scratch()
        with scratch.open("wb") as copy:
            if is_listed(target):
                with target.open("rb") as original:
                    shutil.copyfileobj(original, copy)
            if keep_bytes is not None:
                copy.truncate(keep_bytes)
        # A bucket refuses writes to a file that was renamed while it was open.
        self.commit(scratch, target)
        stream = open_growing(target)
        if self.is_lost:  # the file that was opened may be the successor's
            stream.close()
            raise self._loss()
        return stream

    def _require_held(self) -> None:
        if not is_listed(self.token_file):
            self._has_ended.set()
            raise self._loss()

    def _loss(self) -> OSError:
        return NotADirectoryError(errno.ENOTDIR, "the lease has been lost", str(self._turn))

    def _beat(self, interval_seconds: float) -> None:
        while not self._has_ended.wait(interval_seconds):
            # A hiccup of the file system is no reason to fall silent for good.
            with contextlib.suppress(OSError):
                self._require_held()
                os.utime(self.heartbeat_file)
                # So that a mount's cache cannot hide a request to stop for longer than a beat.
                list_afresh(self._turn.parents[1])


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


def _take_next_turn(directory: Path, owner: Owner, token: str) -> Path:
    while True:
        last = _last_turn(directory)
        if rival := _live_owner(directory / str(last)):
            raise LeaseHeld(rival)
        candidate = directory / f"new-{uuid.uuid4().hex}"
        candidate.mkdir()
        (candidate / token).touch()
        (candidate / OWNER_FILE).write_text(json.dumps(asdict(owner)))
        try:
            return candidate.rename(directory / str(last + 1))
        except OSError:
            shutil.rmtree(candidate)
            if _last_turn(directory) == last:
                raise


def _open_turns(directory: Path) -> list[Path]:
    """Those that are still directories, by a listing, which no mount has cached."""
    with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
        return [Path(each) for each in entries if each.name.isdecimal() and each.is_dir()]
    return []


def _fence(turn: Path) -> None:
    # The old owner's libraries may make the directory anew between the two steps.
    while turn in _open_turns(turn.parent):
        grave = turn.with_name(f"old-{uuid.uuid4().hex}")
        with contextlib.suppress(FileNotFoundError):
            turn.rename(grave)
        with contextlib.suppress(FileExistsError, IsADirectoryError, FileNotFoundError):
            turn.touch(exist_ok=False)
        shutil.rmtree(grave, ignore_errors=True)
