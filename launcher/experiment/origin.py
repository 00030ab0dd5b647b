"""What a run stands on outside its folder: the user's configs, code and input files."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Origin:
    """Where a launch found the user's configs and code."""

    working_dir: str
    config_dirs: tuple[str, ...] = ()
    config_name: str = "config"

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["working_dir"], tuple(record["config_dirs"]), record["config_name"])

    @property
    def import_dirs(self) -> list[str]:
        beside = (each for folder in self.config_dirs for each in (folder, Path(folder).parent))
        return list(dict.fromkeys(map(str, (self.working_dir, *beside))))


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
            if (now or {}).get("sha256") != (recorded[file] or {}).get("sha256")
        ]

    def _of_one(self, file: str, recorded: Any) -> dict[str, Any] | None:
        if not Path(file).is_file():
            return None
        stat = Path(file).stat()
        if recorded and (recorded["bytes"], recorded["time"]) == (stat.st_size, stat.st_mtime_ns):
            return recorded
        if (key := (file, stat.st_size, stat.st_mtime_ns)) not in self._digests:
            self._digests[key] = file_digest(file)
        return {"bytes": stat.st_size, "time": stat.st_mtime_ns, "sha256": self._digests[key]}


@dataclass(frozen=True)
class Provenance:
    """The content of a run's origin.json."""

    origin: Origin
    overrides: tuple[str, ...] = ()  # all that it takes to launch this run alone
    swept: tuple[str, ...] = ()  # those of them that a sweep chose
    data: Mapping[str, Any] | None = None  # how many examples, and which prepared data

    def to_json(self) -> dict[str, Any]:
        own = {"overrides": self.overrides, "swept": self.swept, "data": self.data}
        return {"format_version": FORMAT_VERSION, **vars(self.origin), **own}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        overrides, swept = tuple(record["overrides"]), tuple(record["swept"])
        return cls(Origin.from_json(record), overrides, swept, record["data"])
