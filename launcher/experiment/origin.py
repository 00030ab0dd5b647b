"""What a run stands on outside its folder: the user's configs, code and input files."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Origin:
    """Where a launch found the user's configs and code."""

    working_dir: str
    config_dirs: tuple[str, ...] = ()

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
    files: Mapping[str, Any] = field(default_factory=dict)  # code and inputs, with fingerprints
    data: Mapping[str, Any] | None = None  # how many examples, and which prepared data

    def to_json(self) -> dict[str, Any]:
        own = {"files": self.files, "data": self.data}
        return {"format_version": FORMAT_VERSION, **vars(self.origin), **own}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        origin = Origin(record["working_dir"], tuple(record["config_dirs"]))
        return cls(origin, record["files"], record["data"])

    def changed_files(self, fingerprints: Fingerprints) -> Iterator[str]:
        for file, now in fingerprints.of(self.files, self.files).items():
            if (now or {}).get("sha256") != (self.files[file] or {}).get("sha256"):
                yield file
