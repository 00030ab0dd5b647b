"""An experiment's folder: where it came from, and its runs."""

import itertools
import platform
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from launcher.config.inputs import MOUNT_ADVICE
from launcher.distribution import FULL, SKINNY, installed_version
from launcher.errors import InputError, RunError
from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.lease import Lease, Owner, live_owner, wait_for_lease
from launcher.experiment.naming import hash_in
from launcher.experiment.origin import Provenance
from launcher.experiment.run import RunFolder, Status, frozen_files
from launcher.experiment.spec import RunSpec

FORMAT_VERSION = 1
RECORD = "experiment.json"
SET_ASIDE = "set-aside"
LEASE_SECONDS = 30.0
PACKAGES = (FULL, SKINNY, "hydra-core", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint")

# By an environment's folder, each of its packages as "name-version".
Packages = dict[str, list[str]]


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

    @classmethod
    def find_one(cls, folder: Path) -> tuple[Self, RunFolder]:
        """As `find`, for a folder that has to stand for one run."""
        experiment, runs = cls.find(folder)
        if len(runs) != 1:
            example = f", such as {runs[0].path}" if runs else ""
            raise InputError(f"{folder}: has {len(runs):,} runs; name one{example}")
        return experiment, runs[0]

    @property
    def exists(self) -> bool:
        return (self.path / RECORD).exists()

    @property
    def created(self) -> str:
        """The time of its first launch, which tells it from an earlier one of the same name."""
        return self.record()["created"] if self.exists else ""

    def record(self) -> dict[str, Any]:
        try:
            return read_versioned(self.path / RECORD, FORMAT_VERSION)
        except ValueError as error:
            raise InputError(f"{self.path / RECORD}: is damaged ({error}); restore it") from None

    def file_versions(self) -> list[dict[str, Any]]:
        """The fingerprints of the code and inputs, by name, for each version from the first."""
        record = self.record()
        return [*(each["files"] for each in record.get("earlier_versions", [])), record["files"]]

    def launches(self) -> list[dict[str, Any]]:
        """For each of its commands: `time`, `command`, `git_commit` and `packages`."""
        record = self.record()
        versions = [f"{name}-{version}" for name, version in record["versions"].items()]
        first = {key: record[key] for key in ("command", "git_commit")}
        first |= {"time": record["created"], "packages": record.get("packages") or {"": versions}}
        launches = [first]
        for later in record["later_commands"]:
            launches.append({"git_commit": None, "packages": launches[-1]["packages"], **later})
        return launches

    def runs(self) -> list[RunFolder]:
        folders = map(RunFolder, sorted((self.path / "runs").glob("*")))
        return [folder for folder in folders if folder.is_frozen]

    def runs_by_hash(self) -> dict[str, RunFolder]:
        return {hash_in(run.path.name): run for run in self.runs()}

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / "runs" / name)

    @contextmanager
    def editing(self) -> Iterator["ExperimentWriter"]:
        """Hold the experiment's lease, since several launches may want to change it at once."""
        if not self.path.is_dir():
            raise self.deletion()
        with writing_to(self.path), wait_for_lease(self.path / ".lease", LEASE_SECONDS) as lease:
            yield ExperimentWriter(self, lease)

    @contextmanager
    def launcher_lease(self) -> Iterator[Lease]:
        """Register a live launcher, so that others can tell that pending runs will be started."""
        directory = self.path / ".launchers" / uuid.uuid4().hex
        directory.parent.mkdir(exist_ok=True)
        try:
            with Lease(directory, LEASE_SECONDS) as lease:
                yield lease
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def deletion(self) -> RunError:
        return RunError(f"{self.path}: has been deleted, so its runs were stopped")

    def launchers(self) -> list[Owner]:
        return list(filter(None, map(live_owner, self.path.glob(".launchers/*"))))

    @property
    def stop_file(self) -> Path:
        """A marker file. While it exists, a search starts no more trials."""
        return self.path / ".stop"


@dataclass(frozen=True)
class FileChanges:
    """What a launch has found out about its runs' code and inputs, for experiment.json."""

    version: int  # the newest when the launch looked
    files: Mapping[str, Any]  # fingerprints to record
    changed: Sequence[str]  # accepted changes, which start the next version


@dataclass(frozen=True)
class ExperimentWriter:
    experiment: Experiment
    lease: Lease

    def note_launch(
        self, command: Sequence[str], working_dir: str, changes: FileChanges, packages: Packages
    ) -> int:
        """Record a command in experiment.json, and return its number there, from 0."""
        if self.experiment.exists:
            record = self.experiment.record()
            entry: dict[str, Any]
            entry = {"time": _now(), "command": list(command), "adopted": list(changes.changed)}
            entry["git_commit"] = _git_commit()
            known = [each["packages"] for each in record["later_commands"] if "packages" in each]
            is_same = packages in ({}, (known or [record.get("packages")])[-1])
            record["later_commands"].append(entry | ({} if is_same else {"packages": packages}))
        else:
            record = _first_record(command) | {"packages": packages}
            record["location"] = [str(self.experiment.path), working_dir]
        earlier = record.setdefault("earlier_versions", [])
        if changes.version != len(earlier) + 1:
            raise InputError(
                f"{self.experiment.path}: another command has just adopted a change; try again"
            )
        if changes.changed:
            earlier.append({"files": record["files"], "ended_by": list(changes.changed)})
        self.write_record(record | {"files": record["files"] | changes.files})
        self.experiment.stop_file.unlink(missing_ok=True)
        return len(record["later_commands"])

    def add_fingerprints(self, version: int, files: Mapping[str, Any]) -> None:
        """Record inputs of a version that did not exist at its launch. Known ones stay."""
        record = self.experiment.record()
        known = [*record.get("earlier_versions", []), record][version - 1]["files"]
        known |= {name: each for name, each in files.items() if not known.get(name)}
        self.write_record(record)

    def write_record(self, record: Mapping[str, Any]) -> None:
        text = to_json({"format_version": FORMAT_VERSION, **record}, indent=2)
        self.lease.write(self.experiment.path / RECORD, text)

    def set_aside(self, path: Path) -> Path:
        """Move a run's folder, or another file, to where no command but its own will find it."""
        folder = self.experiment.path / SET_ASIDE
        folder.mkdir(exist_ok=True)
        names = (f"{number}-{path.name}" for number in itertools.count(1))
        return path.rename(next(folder / name for name in names if not (folder / name).exists()))

    def add_runs(self, runs: Iterable[tuple[str, RunSpec, Provenance, str | None]]) -> None:
        """Create the runs' folders. All are built in scratch first, so none is left half made."""
        built = self.lease.scratch()
        built.mkdir()
        for name, spec, provenance, job in runs:
            status = {"status.json": Status(notes=list(spec.notes), job=job).to_text()}
            (built / name).mkdir()
            for file, text in (status | frozen_files(spec, provenance)).items():
                (built / name / file).write_text(text, encoding="utf-8")
        (self.experiment.path / "runs").mkdir(exist_ok=True)
        for folder in list(built.iterdir()):
            if not (target := self.experiment.run(folder.name)).is_frozen:
                if target.path.exists():  # a program wrote on after its run had been deleted
                    self.set_aside(target.path)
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
    versions = {name: version for name in PACKAGES if (version := installed_version(name))}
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


def installed_packages(programs: Iterable[str]) -> Packages:
    """The packages of the launcher's environment, and of those that these programs belong to."""
    found = filter(None, map(shutil.which, set(programs)))
    prefixes = {Path(sys.prefix), *(Path(program).absolute().parent.parent for program in found)}
    listed = {
        str(prefix): sorted(x.stem for x in prefix.glob("lib/python*/*-packages/*.dist-info"))
        for prefix in sorted(prefixes)
    }
    return {prefix: names for prefix, names in listed.items() if names}
