"""`RunSpec`: all that the launch half knows of a run."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from launcher.config.context import PlanContext
from launcher.config.fields import Key
from launcher.config.hardware import Resources
from launcher.config.schema import Config, has_mark
from launcher.config.values import Values, leaves

PLAN_VERSION = 1


@dataclass
class RunInputs:
    """The files that a run's config names. Data goes by the name that `Fingerprints` takes."""

    data: list[str] = field(default_factory=list)  # files, folders and globs; they need not exist
    outputs: list[str] = field(default_factory=list)
    # For a program that is started by a command line:
    command: Sequence[str] = ()
    code: list[Path] = field(default_factory=list)  # the code and config files that it names
    words: list[str] = field(default_factory=list)  # all of its values, and its arguments'
    # Folders of files that the frozen config was composed from. An edit there makes another run.
    config_dirs: Sequence[str] = ()


@dataclass(frozen=True)
class RunSpec(ABC):
    """A planned run. Each app has a subclass, which also holds what only that app needs.

    A point is planned once, and its spec travels to the worker with each request.
    """

    app: ClassVar[str]  # the name of its entry point
    # Whether it saves checkpoints by step, which the launcher can list, stop at and clean.
    has_step_checkpoints: ClassVar[bool] = False
    # Whether one worker can start the processes of all its hosts on one machine's devices.
    starts_own_ranks: ClassVar[bool] = False
    # How much longer than the stall limit its worker may take to stop the run by itself.
    stall_grace_seconds: ClassVar[float] = 0.0

    config: Config
    context: PlanContext

    @property
    @abstractmethod
    def resources(self) -> Resources:
        """The hosts and devices that a cluster has to give the run."""

    @property
    def identity(self) -> Config:
        """The config that names the run, so that a repeated command finds it again."""
        return self.context.unnumbered or self.context.untuned or self.config

    @property
    def worker_key(self) -> Hashable:
        """A key that is equal for runs that one warm worker can serve."""
        return self.app, self.resources, self.config.cache_dir, self.config.cluster.kind

    @property
    def program_key(self) -> str | None:
        """A key that is equal for runs that share a compiled program. None if there is none."""
        return None

    @property
    @abstractmethod
    def check_key(self) -> Hashable:
        """A key that is equal for runs for which one check in a worker will do."""

    @property
    def notes(self) -> list[str]:
        """What a user should know about the run."""
        return self.context.notes

    @abstractmethod
    def inputs(self, working_dir: str) -> RunInputs: ...

    def params(self) -> Values:
        """Its hyperparameters for a tracker, by dotted key: all that is set and can matter."""
        return {
            key: value
            for key, value in leaves(self.config.to_values())
            if value not in (None, {}, []) and not has_mark(key, Key.INCIDENTAL)
        }

    def summary(self) -> dict[str, str]:
        """Its cells in the table of a sweep's plan, by heading."""
        resources = self.resources
        return {"devices": str(resources.hosts * max(resources.devices_per_host, 1))}

    def to_json(self) -> dict[str, Any]:
        """The content of plan.json."""
        return {
            "format_version": PLAN_VERSION,
            "hosts": self.resources.hosts,
            **self._own_json(),
            "notes": self.notes,
            "warnings": self.context.warnings,
            "missing_files": self.context.missing_files,
            "config": self.config.to_values(),
        }

    def _own_json(self) -> dict[str, Any]:
        return {}
