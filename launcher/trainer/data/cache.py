"""The `Workspace` that a task prepares its data in: a cache by content, shared between workers."""

import hashlib
import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.config import remote
from launcher.config.inputs import is_path_key
from launcher.errors import InputError
from launcher.experiment.cache_folder import note_use
from launcher.experiment.fingerprints import file_digest
from launcher.experiment.lease import Lease, Owner, wait_for_lease
from launcher.trainer.data.code_digest import code_digest

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0


class DataCache:
    """The `Workspace` of one task, with what it has prepared, kept and noted."""

    def __init__(
        self, cache_dir: Path, rebuild: bool = False, recalled: Mapping[str, bytes] = {}
    ) -> None:
        self._root = cache_dir / "data"
        self._rebuild, self._recalled = rebuild, recalled
        self.entries: list[str] = []
        self.kept: dict[str, bytes] = {}
        self.notes: list[str] = []

    def recall(self, name: str) -> Path | None:
        if (content := self._recalled.get(name)) is None:
            return None

        def write(folder: Path) -> None:
            (folder / name).write_bytes(content)

        return self.cached("kept", [], [name, hashlib.sha256(content).hexdigest()], write) / name

    def note(self, text: str) -> None:
        self.notes.append(text)

    def keep(self, file: str | Path, name: str) -> None:
        self.kept[name] = Path(file).read_bytes()

    def cached(
        self, name: str, files: Sequence[str | Path], settings: Any, build: Callable[[Path], None]
    ) -> Path:
        digests = [file_digest(file, self._root.parent) for file in files]
        content = json.dumps([digests, settings], sort_keys=True)
        entry = f"{name}-{hashlib.sha256(content.encode()).hexdigest()[:20]}"
        self.entries.append(entry)
        # Runs record the entry's name, so the version of the user's code is a folder within it.
        code = code_digest(build, sys._getframe(1))
        folder = self._root / entry / (f"code-{code}" if code else "") / "ready"
        note_use(self._root.parent, self._root / entry)
        if self._rebuild or not _is_whole(folder):
            with self._wait_for_turn(folder.parent) as lease:
                # Whoever we waited for has most likely done the work.
                if self._rebuild or not _is_whole(folder):
                    logger.info("preparing the data in %s", folder.parent)
                    _fill(lease, folder, build)
        return folder

    def _wait_for_turn(self, entry: Path) -> Lease:
        def announce(owner: Owner) -> None:
            logger.info("waiting for %s, which is preparing the same data", owner)

        try:
            entry.mkdir(parents=True, exist_ok=True)
            return wait_for_lease(entry / ".lease", LEASE_SECONDS, announce)
        except OSError as error:
            raise InputError(
                f"cache_dir={self._root.parent}: cannot be written ({error.strerror}); "
                "name another folder"
            ) from None


def _fill(lease: Lease, folder: Path, build: Callable[[Path], None]) -> None:
    scratch = lease.scratch()
    scratch.mkdir()
    build(scratch)
    if folder.exists():
        lease.remove(folder)
    lease.write(_inventory_file(folder), json.dumps(_inventory(scratch)))
    lease.commit(scratch, folder)


def _inventory_file(folder: Path) -> Path:
    return folder.with_name("inventory.json")


def _inventory(folder: Path) -> dict[str, int]:
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.stat().st_size for file in files}


def _is_whole(folder: Path) -> bool:
    """Whether a folder has all its files. Scratch disks are purged file by file."""
    try:
        expected = json.loads(_inventory_file(folder).read_bytes())
        return folder.is_dir() and expected.items() <= _inventory(folder).items()
    except (OSError, ValueError):
        return False


def with_local_copies(arguments: Mapping[str, Any], cache: DataCache) -> dict[str, Any]:
    """A task's arguments, with each path in cloud storage replaced by a copy in the cache."""

    def local(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(local, value))
        return str(fetch(value, cache)) if remote.is_address(value) else value

    return {name: local(each) if is_path_key(name) else each for name, each in arguments.items()}


def fetch(address: str, cache: DataCache) -> Path:
    """The local copy of a remote file or folder, under its own name."""
    parent, _, name = address.rstrip("/").rpartition("/")
    versions = {each: remote.version(each) for each in remote.find(address)}
    if not versions:
        raise InputError(f"{address}: is no longer there; put it back")

    def download(folder: Path) -> None:
        for each in versions:
            place = Path(each.removeprefix(f"{parent}/"))
            if ".." in place.parts or place.is_absolute():
                raise InputError(f"{each}: cannot be a file's name; rename the object")
            remote.download(each, folder / place)

    return cache.cached("download", [], versions, download) / name
