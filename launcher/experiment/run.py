"""One run's folder: its frozen config and plan, and its status."""

import dataclasses
import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

import yaml

from launcher.config.pretrained import MANIFEST
from launcher.config.schema import Config
from launcher.config.validate import parse_config
from launcher.config.values import Values, for_json
from launcher.errors import InputError
from launcher.experiment import origin
from launcher.experiment.checkpoint_files import checkpoint_times
from launcher.experiment.files import read_versioned, to_json, write_atomically
from launcher.experiment.lease import Lease, LeaseHeld, Owner, live_owner
from launcher.experiment.mounts import is_on_bucket, read_shared
from launcher.experiment.spec import RunSpec

STATUS_VERSION = 1
PROGRESS_EVERY_SECONDS = 0.2
PROGRESS_EVERY_SECONDS_ON_A_BUCKET = 3.0
NEW_LENGTH = (
    "the length was changed on the way, so a fresh run of this length may follow other rates"
)

State = Literal["pending", "running", "finished", "failed", "lost", "cancelled", "pruned"]
# Who is to blame for a failure. A job starts a run again only after a fault of the machine.
FailureKind = Literal["program", "machine", "divergence"]
ACTIVE = ("pending", "running")
ENDED = ("finished", "failed", "pruned")


@dataclass(frozen=True)
class Stop:
    """A request to end a run, and what to write down when it has ended."""

    state: State
    reason: str


PAUSE = Stop("pending", "requeued at the warning that its time is nearly up")


class Finding(TypedDict):
    """A warning or stop that one of the debugger's rules has raised."""

    rule: str
    action: str
    step: int
    message: str


def describe(finding: Finding) -> str:
    return f"{finding['rule']} at step {finding['step']}: {finding['message']}"


@dataclass(frozen=True)
class Status:
    state: State = "pending"
    attempts: int = 0
    reason: str | None = None
    steps_done: int = 0
    steps: int | None = None
    seconds: float = 0.0
    metrics: dict[str, float | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    failure_kind: FailureKind | None = None  # None unless it has failed
    job: str | None = None  # the ticket of the queued job that may run it
    faults: int = 0  # starts lost to the machine, with no new checkpoint between them
    saved_at_fault: int = 0  # the time in nanoseconds of the newest checkpoint, at the last fault

    def to_text(self) -> str:
        return to_json({"format_version": STATUS_VERSION, **vars(self)}, indent=2)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.json"

    @property
    def stop_file(self) -> Path:
        return self.path / ".stop"

    @property
    def log_file(self) -> Path:
        return self.path / "log.txt"

    @property
    def model_file(self) -> Path:
        return self.path / "model.onnx"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def tensors(self) -> Path:
        return self.path / "tensors"

    @property
    def is_frozen(self) -> bool:
        return (self.path / "config.yaml").exists()

    def rank_log_file(self, rank: int) -> Path:
        return self.path / f"log-rank{rank}.txt"

    def checkpoint(self, steps_done: int) -> Path:
        return self.path / "checkpoints" / f"step-{steps_done:08d}"

    def saved_steps(self) -> list[int]:
        names = (each.name.removeprefix("step-") for each in self.path.glob("checkpoints/step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def owner(self) -> Owner | None:
        return live_owner(self.path / ".lease")

    def take(self, timeout_seconds: float = 30.0) -> "RunWriter":
        try:
            return RunWriter(self, timeout_seconds)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.path}: has been deleted; launch the run again") from None
        except LeaseHeld as held:
            raise self._busy(held.owner) from None

    def record_unwatched_end(
        self, state: State, reason: str, kind: FailureKind | None = None
    ) -> None:
        """Record how a run ended whose worker could not. A new owner's status is left alone."""
        with suppress(InputError), self.take() as writer:
            if writer.status.state in ACTIVE:
                writer.update(state=state, reason=reason, failure_kind=kind)

    def request_stop(self, stop: Stop) -> None:
        """Ask the run to stop, from any host. Its owner looks for the file between steps."""
        write_atomically(self.stop_file, to_json(vars(stop)))

    def requested_stop(self) -> Stop | None:
        if not self.stop_file.exists():  # the usual answer, for the least work
            return None
        try:
            return Stop(**json.loads(read_shared(self.stop_file)))
        except FileNotFoundError:
            return None

    def last_progress(self) -> tuple[int, ...]:
        """File times that change whenever the run makes progress."""
        return _changed_at(self.status_file), _changed_at(self.log_file)

    def last_save(self) -> int:
        """The time in nanoseconds of the newest file of any checkpoint, or 0."""
        return max(checkpoint_times(self.path).values(), default=0)

    def refuse_if_live(self) -> None:
        if owner := self.owner():
            raise self._busy(owner)

    def _busy(self, owner: Owner) -> InputError:
        return InputError(
            f"{self.path}: is being run by {owner}; wait for it or stop it. It can be taken over "
            f"once it has been silent for {owner.timeout_seconds:g} seconds"
        )

    def config(self) -> Config:
        file = self.path / "config.yaml"
        try:
            values = yaml.load(read_shared(file), yaml.CSafeLoader)
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"{file}: cannot be read: {' '.join(str(error).split())}") from None
        if not isinstance(values, dict):
            raise InputError(f"{file}: holds no config; copy it back from plan.json")
        return parse_config(values)

    def config_values(self) -> Values:
        """The config as plain values, unchecked, and far quicker than `config`."""
        try:
            return json.loads(self.plan_file.read_bytes())["config"]
        except (OSError, ValueError, KeyError):
            return self.config().to_values()

    def provenance(self) -> origin.Provenance:
        file = self.path / "origin.json"
        try:
            return origin.Provenance.from_json(read_versioned(file, origin.FORMAT_VERSION))
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{file}: cannot be read ({error}); restore it") from None

    def status(self) -> Status:
        status = self.recorded_status()
        if status.state == "running" and self.owner() is None:
            # The owner may have finished between our two looks.
            status = self.recorded_status()
            if status.state == "running":
                return dataclasses.replace(status, state="lost", reason="its process is gone")
        return status

    def recorded_status(self) -> Status:
        try:
            status = Status(**read_versioned(self.status_file, STATUS_VERSION))
        except FileNotFoundError:
            return Status()
        except (ValueError, TypeError):
            status = Status(state="lost", reason="status.json is damaged")
        if status.state in ("pending", "finished"):
            return status
        # Progress is written down only now and then, so a checkpoint may be ahead of it. A script's
        # have no manifest, and may count anything.
        saved = (n for n in self.saved_steps() if (self.checkpoint(n) / MANIFEST).exists())
        return dataclasses.replace(status, steps_done=max([status.steps_done, *saved]))


class RunWriter(Lease):
    """The only way to change a run's folder."""

    def __init__(self, folder: RunFolder, timeout_seconds: float) -> None:
        super().__init__(folder.path / ".lease", timeout_seconds)
        self.folder = folder
        self.status = folder.recorded_status()
        self._written, self._next_note = "", 0.0
        is_slow = is_on_bucket(folder.path)
        self._note_every = PROGRESS_EVERY_SECONDS_ON_A_BUCKET if is_slow else PROGRESS_EVERY_SECONDS
        self._updating = threading.RLock()

    def freeze(self, spec: RunSpec, provenance: origin.Provenance, job: str | None = None) -> None:
        """Make the run ready for another attempt."""
        folder = self.folder
        old, new = folder.config() if folder.saved_steps() else spec.config, spec.config
        has_new_length = old.to_values().get("train") != new.to_values().get("train")
        notes = [NEW_LENGTH] if has_new_length or NEW_LENGTH in self.status.notes else []
        for name, text in frozen_files(spec, provenance).items():
            self.write(self.folder.path / name, text)
        self.folder.stop_file.unlink(missing_ok=True)
        self.update(state="pending", reason=None, notes=[*spec.notes, *notes], job=job, faults=0)

    def update(self, **changes: Any) -> None:
        if "state" in changes:
            kind = changes.get("failure_kind") or "program"
            changes["failure_kind"] = kind if changes["state"] == "failed" else None
        with self._updating:
            self.status = dataclasses.replace(self.status, **changes)
            if (text := self.status.to_text()) != self._written or self.is_lost:
                self.write(self.folder.status_file, text)
                self._written, self._next_note = text, time.monotonic() + self._note_every
            else:
                self.note_progress()  # a bucket would make a needless update wait

    def add_notes(self, *notes: str) -> None:
        with self._updating:
            self.update(notes=list(dict.fromkeys([*self.status.notes, *notes])))

    def add_finding(self, finding: Finding) -> None:
        with self._updating:
            self.update(findings=[*self.status.findings, finding])

    def note_progress(self) -> None:
        """Touch status.json, so that the watchdog does not take the run for hung."""
        if time.monotonic() >= self._next_note and not self.is_lost:
            os.utime(self.folder.status_file)
            self._next_note = time.monotonic() + self._note_every


def _changed_at(file: Path) -> int:
    """A file's modification time, or 0 if it is missing or is being replaced."""
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return 0


def frozen_files(spec: RunSpec, provenance: origin.Provenance) -> dict[str, str]:
    record = spec.to_json()
    config = yaml.dump(
        record["config"], Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True
    )
    # config.yaml comes last, since it is what makes the folder count as a run.
    return {
        "origin.json": to_json(provenance.to_json(), indent=2),
        "plan.json": to_json(record | {"config": for_json(record["config"])}),
        "config.yaml": config,
    }
