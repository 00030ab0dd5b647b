"""Fingerprints, which tell whether a file, a folder or a source of weights has changed."""

import glob
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.config import pretrained, remote
from launcher.errors import InputError
from launcher.experiment.files import write_atomically
from launcher.experiment.project_files import (
    CODE_ENDINGS,
    CONFIG_ENDINGS,
    is_environment_or_experiment,
)
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import result_weights

# None stands for something that is not there.
Fingerprint = dict[str, Any] | None

# Marks a name as the value of `task.init_from`, which may be a run or a model on the hub.
WEIGHTS = "init_from="
# The fingerprint of a missing file that is no output, so that its appearing is a change.
ABSENT = {"absent": True}
# The entries of a fingerprint that depend on content alone.
CONTENT_KEYS = ("sha256", "version", "model")
# A larger folder is compared by its files' names, sizes and times, and is never read.
MAX_HASHED_FILES, MAX_HASHED_BYTES = 10_000, 2**30
# The digest of a file of this size is remembered in the cache folder.
LARGE_FILE_BYTES = 2**24
# What programs leave beside their data while they read it.
BYPRODUCTS = ("__pycache__", "*.lock", "*.log", "*.tmp", "*.cache", "nohup.out", "*~")
# At the top of a project, files with these endings are no data.
PROJECT_ENDINGS = ("", ".md", ".html", ".out", ".ipynb", *CODE_ENDINGS, *CONFIG_ENDINGS)


def file_digest(file: str | Path, cache_dir: Path | None = None) -> str:
    """The SHA-256 of a file. A large one is read again only when its size or time has changed."""
    stat = Path(file).stat()
    if cache_dir is None or stat.st_size < LARGE_FILE_BYTES:
        with Path(file).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    identity = os.path.realpath(file), stat.st_ino, stat.st_size, stat.st_mtime_ns
    entry = cache_dir / "digests" / _digest_of(identity)
    with suppress(OSError):
        if known := entry.read_text():
            with suppress(OSError):
                os.utime(entry)  # for `launcher cache --prune`
            return known
    digest = file_digest(file)
    with suppress(OSError):  # the cache only saves time
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, digest)
    return digest


class Fingerprints:
    """A cache of fingerprints by name. A file whose size and time are as recorded is not read."""

    def __init__(
        self, cache_dir: Path | None = None, is_ignored: Callable[[str], bool] = lambda name: False
    ) -> None:
        self._cache_dir, self._is_ignored = cache_dir, is_ignored
        self._taken: dict[str, Fingerprint] = {}

    def of(self, name: str, recorded: Fingerprint = None) -> Fingerprint:
        return self._taken[name] if name in self._taken else self.afresh(name, recorded)

    def afresh(self, name: str, recorded: Fingerprint = None) -> Fingerprint:
        """Take a fingerprint again, for a file that may have been written since the last time."""
        known = self._taken.get(name) or recorded or {}
        self._taken[name] = None if self._is_ignored(name) else self._take(name, known)
        return self._taken[name]

    def changes(self, recorded: Mapping[str, Fingerprint]) -> list[str]:
        """The names whose content is not as recorded. What was not there then is passed over."""
        return [
            name
            for name, before in recorded.items()
            if before and not (self._is_ignored(name) or _is_same(before, self.of(name, before)))
        ]

    def _take(self, name: str, recorded: Mapping[str, Any]) -> Fingerprint:
        if name.startswith(WEIGHTS):
            return self._of_weights(name.removeprefix(WEIGHTS), recorded)
        if remote.is_address(name):
            return _of_address(name)
        try:
            if Path(name).is_file():
                return self._of_file(Path(name), recorded)
            return self._of_files(name, _members(name), recorded)
        except OSError:  # it cannot be read, so no run has read it either
            return None

    def _of_file(self, file: Path, recorded: Mapping[str, Any]) -> dict[str, Any]:
        stat = file.stat()
        now = {"bytes": stat.st_size, "time": stat.st_mtime_ns}
        is_untouched = now.items() <= recorded.items()
        return now | {
            "sha256": recorded["sha256"] if is_untouched else file_digest(file, self._cache_dir)
        }

    def _of_files(
        self, name: str, files: Iterable[Path], recorded: Mapping[str, Any]
    ) -> Fingerprint:
        top = name if Path(name).is_dir() else str(Path(name).parent)
        stats = {file: file.stat() for file in sorted(files) if not self._is_ignored(str(file))}
        if not stats:
            return None
        rows = [(os.path.relpath(f, top), s.st_size, s.st_mtime_ns) for f, s in stats.items()]
        listing, size = _digest_of(rows), sum(stat.st_size for stat in stats.values())
        if listing == recorded.get("listing"):
            return dict(recorded)
        content = listing
        if len(stats) <= MAX_HASHED_FILES and size <= MAX_HASHED_BYTES:
            digests = (file_digest(file, self._cache_dir) for file in stats)
            content = _digest_of([(row[0], x) for row, x in zip(rows, digests, strict=True)])
        return {"files": len(stats), "bytes": size, "listing": listing, "sha256": content}

    def _of_weights(self, source: str, recorded: Mapping[str, Any]) -> Fingerprint:
        if remote.is_address(source):
            return _of_address(source)
        try:
            if not Path(source).is_absolute():
                return {"version": pretrained.from_hub(source, False).name}  # its commit
            if not (path := Path(source)).exists():  # a TensorFlow checkpoint's prefix
                files = path.parent.glob(f"{glob.escape(path.name)}.*")
                return self._of_files(source, files, recorded)
            if (path / pretrained.MANIFEST).is_file():
                return _of_checkpoint(path)
            if path.is_dir() and (run := RunFolder(pretrained.home_of(path))).is_frozen:
                return self._of_run(run)
        except (InputError, OSError, ValueError, KeyError):  # loading it will say what is wrong
            return None
        return self._take(source, recorded)

    def _of_run(self, run: RunFolder) -> Fingerprint:
        """The fingerprint of a run's checkpoint and model.onnx; `clean` may leave only one."""
        found: dict[str, Any] = {}
        if (weights := result_weights(run)) and weights.is_dir():
            found |= _of_checkpoint(weights)
        if run.model_file.is_file():
            found["model"] = file_digest(run.model_file, self._cache_dir)
        return found or None


def is_quick_to_read(path: Path) -> bool:
    """Whether there is a file or a folder of files here, of a size that is hashed whole."""
    try:
        files = itertools.islice(_members(str(path)), MAX_HASHED_FILES + 1)
        sizes = [file.stat().st_size for file in files]
    except OSError:
        return False
    return 0 < len(sizes) <= MAX_HASHED_FILES and sum(sizes) <= MAX_HASHED_BYTES


def describe_input(name: str) -> str:
    return f"task.{name}" if name.startswith(WEIGHTS) else name


def relative_names(files: Mapping[str, Fingerprint], working_dir: str) -> dict[str, Fingerprint]:
    """Fingerprints under names that are the same in every copy of a project."""
    return {describe_input(k).replace(f"{working_dir}/", "", 1): x for k, x in files.items()}


def differing_files(one: Mapping[str, Fingerprint], other: Mapping[str, Fingerprint]) -> list[str]:
    """The names that both have recorded, with other content."""
    return [
        name
        for name, own in one.items()
        if own and (theirs := other.get(name)) and own != theirs and not _is_same(own, theirs)
    ]


def _is_same(before: Mapping[str, Any], now: Fingerprint) -> bool:
    if before == ABSENT:
        return now is None
    shared = next((key for key in CONTENT_KEYS if key in before and key in (now or {})), None)
    return bool(now and shared and before[shared] == now[shared])


def _of_checkpoint(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / pretrained.MANIFEST).read_bytes())
    arrays = manifest["arrays"]
    if manifest.get("shares_frozen"):
        arrays |= {pretrained.FROZEN: _of_checkpoint(folder.with_name(pretrained.FROZEN))}
    return {"version": _digest_of(arrays)}


def _of_address(address: str) -> Fingerprint:
    versions = {each: remote.version(each) for each in remote.find(address)}
    return {"version": versions.get(address) or _digest_of(versions)} if versions else None


def _members(name: str) -> Iterator[Path]:
    """The files that a folder or a glob stands for."""
    if not Path(name).is_dir():
        yield from filter(Path.is_file, map(Path, glob.iglob(name, recursive=True)))  # noqa: PTH207
        return
    is_project = (Path(name) / ".git").exists() or any(Path(name).glob("*.py"))
    seen = set()
    for top, folders, files in os.walk(name, followlinks=True):
        is_repeated = (real := os.path.realpath(top)) in seen
        seen.add(real)
        if is_repeated or (top != name and is_environment_or_experiment([*folders, *files])):
            folders.clear()
            continue
        folders[:] = sorted(filter(_may_be_data, folders))
        for file in (Path(top, each) for each in files if _may_be_data(each)):
            is_of_the_project = is_project and top == name and file.suffix in PROJECT_ENDINGS
            if file.is_file() and not is_of_the_project:
                yield file


def _may_be_data(name: str) -> bool:
    return not name.startswith(".") and not any(map(Path(name).match, BYPRODUCTS))


def _digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
