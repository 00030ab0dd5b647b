"""The cache folder: which entries it has, when each was last used, and who is using it now.

A process that uses the cache holds a lease in `users/` until it ends, and sets the time of each
entry that it opens. So whatever a live process has open is newer than the oldest live lease.
"""

import functools
import math
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.experiment.lease import Lease, live_owner

USERS, LEASE_NAME = "users", r".+\.[0-9a-f]{32}"
LEASE_SECONDS = 300.0
# By folder: what it holds, and how its entries are named. Nothing else is ever deleted.
KINDS = {
    "data": ("prepared data", r".+-[0-9a-f]{20}"),
    "xla": ("compiled programs", r".+-[0-9a-f]{64}-cache"),
    "ipu": ("compiled IPU programs", r"[0-9a-f]{16}"),
    "digests": ("digests of large files", r"[0-9a-f]{64}"),
}


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    size: int
    last_used: float


def note_use(cache_dir: Path, entry: Path | None = None) -> None:
    """Keep an entry, and those that are written from now on, for as long as this process lives."""
    with suppress(OSError):  # the cache may be read-only, and the entry not yet there
        _lease_for(cache_dir)
        if entry:
            os.utime(entry)


@functools.cache
def _lease_for(cache_dir: Path) -> Lease:
    users, host = cache_dir / USERS, socket.gethostname()
    users.mkdir(parents=True, exist_ok=True)
    _remove_dead(_leases(cache_dir, f"{host}.*"))  # workers are killed, and cannot remove their own
    return Lease(users / f"{host}.{uuid.uuid4().hex}", LEASE_SECONDS)


def _leases(cache_dir: Path, pattern: str = "*") -> list[Path]:
    """Only ours: the cache may lie in a shared folder whose `users/` holds people's files."""
    return [x for x in (cache_dir / USERS).glob(pattern) if re.fullmatch(LEASE_NAME, x.name)]


def _remove_dead(users: Iterable[Path]) -> None:
    for user in users:
        with suppress(OSError):
            # One that is only just being made has no owner yet.
            is_settled = (user / "1").exists() or user.stat().st_mtime < time.time() - LEASE_SECONDS
            if is_settled and live_owner(user) is None:
                shutil.rmtree(user)


def in_use_since(cache_dir: Path) -> float:
    """When the oldest live process began to use the cache. Infinity if there is none."""
    times = [math.inf]
    for user in filter(live_owner, _leases(cache_dir)):
        with suppress(OSError):
            times += [token.stat().st_mtime for token in user.glob("*/token-*")]
    return min(times)


def entries(cache_dir: Path) -> Iterator[Entry]:
    for folder, (kind, pattern) in KINDS.items():
        for path in sorted((cache_dir / folder).glob("*")):
            if re.fullmatch(pattern, path.name) and not path.is_symlink():
                with suppress(FileNotFoundError):
                    files = filter(Path.is_file, [path, *path.rglob("*")])
                    size = sum(file.lstat().st_size for file in files)
                    yield Entry(path, kind, size, path.stat().st_mtime)


def remove(cache_dir: Path, old: Iterable[Entry]) -> Iterator[Entry]:
    """Delete these entries, and yield each. One that has been used since it was listed stays."""
    _remove_dead(_leases(cache_dir))
    for entry in old:
        with suppress(FileNotFoundError):
            if entry.path.stat().st_mtime != entry.last_used:
                continue
            if entry.path.is_dir():
                # First out of sight, so that no run finds half of it.
                shutil.rmtree(entry.path.rename(entry.path.with_name(f".{entry.path.name}")))
            else:
                entry.path.unlink()
            yield entry
