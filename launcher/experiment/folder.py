"""An experiment's folder: where it came from, and its runs."""

import importlib.metadata
import itertools
import platform
import shutil
import subprocess
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from launcher.config.inputs import MOUNT_ADVICE
from launcher.errors import InputError
from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.lease import Lease, Owner, live_owner, wait_for_lease
from launcher.experiment.naming import hash_in
from launcher.experiment.origin import Provenance
from launcher.experiment.run import RunFolder, Status, frozen_files
from launcher.plan.run_plan import RunPlan

FORMAT_VERSION = 1
RECORD = "experiment.json"
LEASE_SECONDS = 30.0
PACKAGES = ("accel-launcher", "hydra-core", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint")


@dataclass(frozen=True)
class Experiment:
    path: Path

    @classmethod
    def dated(cls, output_dir: Path) -> Self:
        with writing_to(output_dir):
            return cls(_dated_folder(output_dir))

    @classmethod
    def if_made_now(cls, output_dir: Path) -> Self:
        return cls(output_dir / f"{datetime.now():%Y-%m-%d/%H-%M-%S}")

    @classmethod
    def find(cls, folder: Path) -> tuple[Self, list[RunFolder]]:
        """The experiment that a folder is or belongs to, and the runs that it stands for."""
        if folder.parts[:1] in (("gs:",), ("s3:",)):
            raise InputError(f"{folder}: an experiment {MOUNT_ADVICE}")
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

    @property
    def exists(self) -> bool:
        return (self.path / RECORD).exists()

    @property
    def created(self) -> str:
        """It tells a folder from an earlier one of the same name."""
        return self.record()["created"] if self.exists else ""

    def record(self) -> dict[str, Any]:
        try:
            return read_versioned(self.path / RECORD, FORMAT_VERSION)
        except ValueError as error:
            raise InputError(f"{self.path / RECORD}: is damaged ({error}); restore it") from None

    def runs(self) -> list[RunFolder]:
        folders = map(RunFolder, sorted((self.path / "runs").glob("*")))
        return [folder for folder in folders if folder.is_frozen]

    def runs_by_hash(self) -> dict[str, RunFolder]:
        return {hash_in(run.path.name): run for run in self.runs()}

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / "runs" / name)

    @contextmanager
    def editing(self) -> Iterator["ExperimentWriter"]:
        """Several launches may share an experiment, so each waits its turn to change it."""
        with writing_to(self.path), wait_for_lease(self.path / ".lease", LEASE_SECONDS) as lease:
            yield ExperimentWriter(self, lease)

    @contextmanager
    def attended(self) -> Iterator[None]:
        """While a launcher is in here, others can tell that pending runs will be started."""
        directory = self.path / ".launchers" / uuid.uuid4().hex
        try:
            with Lease(directory, LEASE_SECONDS):
                yield
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def launchers(self) -> list[Owner]:
        return list(filter(None, map(live_owner, self.path.glob(".launchers/*"))))

    @property
    def stop_file(self) -> Path:
        """While it exists, a search starts no more trials."""
        return self.path / ".stop"


@dataclass(frozen=True)
class ExperimentWriter:
    experiment: Experiment
    lease: Lease

    def note_launch(
        self, command: Sequence[str], files: Mapping[str, Any], adopted: Sequence[str]
    ) -> None:
        """`files` holds the fingerprints of the code and inputs that the runs stand on."""
        if self.experiment.exists:
            record = self.experiment.record()
            entry = {"time": _now(), "command": list(command), "adopted": list(adopted)}
            record["later_commands"].append(entry)
        else:
            record = _first_record(command)
        record["files"] |= files
        text = to_json({"format_version": FORMAT_VERSION, **record}, indent=2)
        self.lease.write(self.experiment.path / RECORD, text)
        self.experiment.stop_file.unlink(missing_ok=True)

    def add_runs(self, runs: Iterable[tuple[str, RunPlan, Provenance, str | None]]) -> None:
        """All are built aside first, so that a launch that is killed leaves no half a sweep."""
        built = self.lease.scratch()
        built.mkdir()
        for name, plan, provenance, job in runs:
            status = {"status.json": Status(notes=list(plan.notes), job=job).to_text()}
            (built / name).mkdir()
            for file, text in (status | frozen_files(plan, provenance)).items():
                (built / name / file).write_text(text, encoding="utf-8")
        (self.experiment.path / "runs").mkdir(exist_ok=True)
        for folder in list(built.iterdir()):
            if not (target := self.experiment.run(folder.name)).is_frozen:
                self.lease.commit(folder, target.path)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be written ({error.strerror}); mend that, or set another output_dir"
        ) from None


def _dated_folder(output_dir: Path) -> Path:
    first = Experiment.if_made_now(output_dir).path
    first.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = first.with_name(f"{first.name}-{number}") if number > 1 else first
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
        "files": {},
    }


def _git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        described = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return described.stdout.strip() or None
