"""One run's folder: its frozen config and plan, and its status."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from launcher.config.schema import Config
from launcher.config.validate import parse_config
from launcher.errors import InputError
from launcher.experiment import origin
from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.lease import Lease, LeaseHeld, Owner, live_owner
from launcher.plan.run_plan import RunPlan

STATUS_VERSION = 1

State = Literal["pending", "running", "finished", "failed", "lost", "cancelled", "pruned"]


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


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "log.txt"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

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
        except LeaseHeld as held:
            raise self._busy(held.owner) from None

    def record_unwatched_end(self, state: State, reason: str) -> None:
        """For a worker that could not say it itself. A new owner's status is left alone."""
        with suppress(InputError), self.take() as writer:
            if writer.status.state in ("pending", "running"):
                writer.update(state=state, reason=reason)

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
            values = yaml.load(file.read_bytes(), yaml.CSafeLoader)
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"{file}: cannot be read: {' '.join(str(error).split())}") from None
        if not isinstance(values, dict):
            raise InputError(f"{file}: holds no config; copy it back from plan.json")
        return parse_config(values)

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
            return Status(**read_versioned(self.path / "status.json", STATUS_VERSION))
        except FileNotFoundError:
            return Status()
        except (ValueError, TypeError):
            return Status(state="lost", reason="status.json is damaged")


class RunWriter(Lease):
    """The only way to change a run's folder."""

    def __init__(self, folder: RunFolder, timeout_seconds: float) -> None:
        super().__init__(folder.path / ".lease", timeout_seconds)
        self.folder = folder
        self.status = folder.recorded_status()

    def freeze(self, plan: RunPlan, provenance: origin.Provenance) -> None:
        """config.yaml comes last, since it is what makes the folder count as a run."""
        self.write(self.folder.path / "origin.json", to_json(provenance.to_json(), indent=2))
        self.write(self.folder.path / "plan.json", to_json(plan.to_json(), indent=2))
        self.write(self.folder.path / "config.yaml", config_as_yaml(plan.config))
        self.update(state="pending", reason=None, notes=list(plan.notes))

    def update(self, **changes: Any) -> None:
        self.status = dataclasses.replace(self.status, **changes)
        record = {"format_version": STATUS_VERSION, **vars(self.status)}
        self.write(self.folder.path / "status.json", to_json(record, indent=2))


def config_as_yaml(config: Config) -> str:
    return yaml.dump(
        config.to_values(), Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True
    )
