"""An experiment's folder: where it came from, and its runs."""

import importlib.metadata
import itertools
import platform
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from launcher.errors import InputError
from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.run import RunFolder

FORMAT_VERSION = 1
RECORD = "experiment.json"
PACKAGES = ("accel-launcher", "hydra-core", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint")


@dataclass(frozen=True)
class Experiment:
    path: Path

    @classmethod
    def create(cls, output_dir: Path, name: str | None, command: Sequence[str]) -> Self:
        """Make a new folder, or continue the one with this name."""
        with writing_to(output_dir):
            experiment = cls(output_dir / name if name else _dated_folder(output_dir))
            (experiment.path / "runs").mkdir(parents=True, exist_ok=True)
            if not (experiment.path / RECORD).exists():
                experiment._write(_first_record(command))
        return experiment

    @classmethod
    def find(cls, folder: Path) -> tuple[Self, list[RunFolder]]:
        """The experiment that a folder is or belongs to, and the runs that it stands for."""
        folder = folder.absolute()
        if (folder / RECORD).exists():
            experiment = cls(folder)
            return experiment, experiment.runs()
        if (folder.resolve().parent.parent / RECORD).exists() and RunFolder(folder).is_frozen:
            return cls(folder.resolve().parent.parent), [RunFolder(folder.resolve())]
        raise InputError(
            f"{folder}: is no experiment or run; name a folder that holds {RECORD}, "
            "or one in its runs/"
        )

    def record(self) -> dict[str, Any]:
        try:
            return read_versioned(self.path / RECORD, FORMAT_VERSION)
        except ValueError as error:
            raise InputError(f"{self.path / RECORD}: is damaged ({error}); restore it") from None

    def runs(self) -> list[RunFolder]:
        folders = map(RunFolder, sorted((self.path / "runs").glob("*")))
        return [folder for folder in folders if folder.is_frozen]

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / "runs" / name)

    def note_command(self, command: Sequence[str], adopted: Sequence[str] = ()) -> None:
        record = self.record()
        entry = {"time": _now(), "command": list(command), "adopted": list(adopted)}
        record["later_commands"].append(entry)
        self._write(record)

    def _write(self, record: dict[str, Any]) -> None:
        scratch = self.path / f".{uuid.uuid4().hex}"
        text = to_json({"format_version": FORMAT_VERSION, **record}, indent=2)
        scratch.write_text(text, encoding="utf-8")
        scratch.replace(self.path / RECORD)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be written ({error.strerror}); mend that, or set another output_dir"
        ) from None


def _dated_folder(output_dir: Path) -> Path:
    now = datetime.now()
    day = output_dir / f"{now:%Y-%m-%d}"
    day.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = day / (f"{now:%H-%M-%S}" + (f"-{number}" if number > 1 else ""))
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _first_record(command: Sequence[str]) -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    return {
        "created": _now(),
        "command": list(command),
        "later_commands": [],
        "git_commit": _git_commit(),
        "versions": {"python": platform.python_version(), **versions},
    }


def _git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        described = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return described.stdout.strip() or None
