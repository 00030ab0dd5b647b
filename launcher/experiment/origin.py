"""What a run stands on outside its folder: the user's configs, code and input files."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from launcher.config import remote
from launcher.config.targets import allow_imports_from

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    """Where the copy of the user's code is."""

    trees: tuple[tuple[str, str], ...]  # each original folder, and its copy
    python_path: tuple[str, ...]  # the copies of what Python would otherwise import in place

    def copy_of(self, path: str) -> str | None:
        for original, copy in self.trees:
            if Path(path).is_relative_to(original):
                return str(copy / Path(path).relative_to(original))
        return None


@dataclass(frozen=True)
class Origin:
    """Where a launch found the user's configs and code."""

    working_dir: str
    config_dirs: tuple[str, ...] = ()
    config_name: str = "config"
    snapshot: Snapshot | None = None

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        snapshot = None
        # In an experiment that was moved, the snapshot's paths lead nowhere.
        if (stored := record["snapshot"]) and Path(stored["trees"][0][1]).is_dir():
            trees = tuple((original, copy) for original, copy in stored["trees"])
            snapshot = Snapshot(trees, tuple(stored["python_path"]))
        config_dirs = tuple(record["config_dirs"])
        return cls(record["working_dir"], config_dirs, record["config_name"], snapshot)

    def with_snapshot(self, snapshot: Snapshot | None) -> Self:
        return dataclasses.replace(self, snapshot=snapshot)

    @property
    def code_key(self) -> object:
        """Equal for runs that one warm worker can serve."""
        return self

    def in_snapshot(self, path: str) -> str:
        """The snapshot's copy of an absolute path, if it has one."""
        copy = self.snapshot and self.snapshot.copy_of(path)
        return copy if copy and os.path.exists(copy) else path  # noqa: PTH110

    def holds_copy_of(self, file: str) -> bool:
        copy = self.in_snapshot(file)
        return copy != file and Path(copy).resolve() != Path(file).resolve()

    @property
    def flags(self) -> list[str]:
        """Those that lead a command to the same configs."""
        words = [word for folder in self.config_dirs for word in ("--config-dir", folder)]
        return words + (["--config-name", self.config_name] if self.config_name != "config" else [])

    @property
    def start_dir(self) -> str:
        return self.in_snapshot(self.working_dir)

    @property
    def import_dirs(self) -> list[str]:
        beside = (each for folder in self.config_dirs for each in (folder, Path(folder).parent))
        return list(dict.fromkeys(self.in_snapshot(str(x)) for x in (self.working_dir, *beside)))

    def enter(self) -> None:
        """Make this process import the user's code, and start where relative paths lead."""
        allow_imports_from(self.import_dirs)
        with suppress(OSError):
            os.chdir(self.start_dir)

    def in_command(self, word: str) -> str:
        """A word of a script's command, leading to the snapshot's copy of a file that it names."""
        return self.in_snapshot(word)

    @property
    def environment(self) -> dict[str, str]:
        """What makes a worker, and a script that it starts, import the snapshot."""
        if not (self.snapshot and self.snapshot.python_path):
            return {}
        folders = [*self.snapshot.python_path, os.environ.get("PYTHONPATH")]
        return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def file_digest(file: str | Path) -> str:
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class Fingerprints:
    """Reads each file at most once, and not at all if its size and time are as recorded."""

    def __init__(self) -> None:
        self._digests: dict[tuple[str, int, int], str] = {}

    def of(self, files: Iterable[str], recorded: Mapping[str, Any] = {}) -> dict[str, Any]:
        return {file: self._of_one(file, recorded.get(file)) for file in sorted(files)}

    def changes(self, recorded: Mapping[str, Any]) -> list[str]:
        return [
            file
            for file, now in self.of(recorded, recorded).items()
            if _content(now) != _content(recorded[file])
        ]

    def _of_one(self, file: str, recorded: Any) -> dict[str, Any] | None:
        if remote.is_address(file):
            return {"version": remote.version(file)}
        if not Path(file).is_file():
            return None
        stat = Path(file).stat()
        if recorded and (recorded["bytes"], recorded["time"]) == (stat.st_size, stat.st_mtime_ns):
            return recorded
        if (key := (file, stat.st_size, stat.st_mtime_ns)) not in self._digests:
            self._digests[key] = file_digest(file)
        return {"bytes": stat.st_size, "time": stat.st_mtime_ns, "sha256": self._digests[key]}


def _content(fingerprint: Mapping[str, Any] | None) -> object:
    return fingerprint and (fingerprint.get("sha256") or fingerprint.get("version"))


@dataclass(frozen=True)
class Provenance:
    """The content of a run's origin.json."""

    origin: Origin
    overrides: tuple[str, ...] = ()  # all that it takes to launch this run alone
    swept: tuple[str, ...] = ()  # those of them that a sweep chose
    data: Mapping[str, Any] | None = None  # how many examples, and which prepared data

    def to_json(self) -> dict[str, Any]:
        own = {"overrides": self.overrides, "swept": self.swept, "data": self.data}
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self.origin), **own}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        overrides, swept = tuple(record["overrides"]), tuple(record["swept"])
        return cls(Origin.from_json(record), overrides, swept, record["data"])
