"""What the launcher and a worker say to each other."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from launcher.config.schema import Config
from launcher.config.secrets import environment_for
from launcher.experiment.origin import Origin
from launcher.experiment.run import FailureKind, RunFolder
from launcher.experiment.spec import RunSpec


@dataclass(frozen=True)
class Request:
    spec: RunSpec
    origin: Origin
    is_for_another_machine: bool = dataclasses.field(default=False, kw_only=True)
    # All output goes to the run's log, and none to the terminal.
    is_quiet: bool = dataclasses.field(default=False, kw_only=True)
    # For a worker that does not inherit the launcher's environment. A request is never stored.
    secrets: Mapping[str, str] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "secrets", environment_for(self.config.to_values()))

    @property
    def config(self) -> Config:
        return self.spec.config

    def simulated(self) -> Self:
        """For a check on a machine that lacks the run's devices."""
        return dataclasses.replace(self, is_for_another_machine=True)


@dataclass(frozen=True)
class Check(Request):
    """Load the run's code and data to find their mistakes. Nothing is written under output_dir."""

    rebuild_cache: bool = False
    folder: RunFolder | None = None  # of a run that goes on from a checkpoint of its own
    lacks_inputs: bool = False  # an earlier experiment has yet to write some of them


@dataclass(frozen=True)
class Train(Request):
    """Carry out the run in this folder."""

    folder: RunFolder


@dataclass(frozen=True)
class Reply:
    """A worker's answer. With no problems, failure or death, it did what was asked."""

    problems: Sequence[str] = ()
    failure: str | None = None  # why it failed, if that could not be written to its status
    data: Mapping[str, Any] | None = None
    code_files: Sequence[str] = ()
    result: Any = None  # what else the app has found out, for its own use
    death: str | None = None  # how the worker ended, in place of answering
    exit_code: int | None = None  # of a worker that died; minus the number of a signal
    failure_kind: FailureKind = "program"  # of its death or its problems
    is_spent: bool = False  # after an error that nobody expected, it is not to be used again


class Worker(Protocol):
    """A worker, as the pool sees it."""

    def ask(self, request: Request) -> Reply: ...

    def send_signal(self, number: int) -> None:
        """Ask it to save and stop."""

    def kill(self) -> None:
        """End it from another thread than the one that is asking."""

    def close(self) -> None: ...
