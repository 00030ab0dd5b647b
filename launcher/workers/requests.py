"""What the launcher and a worker say to each other."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from launcher.config.schema import Config
from launcher.config.secrets import environment_for
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder


@dataclass(frozen=True)
class Request:
    config: Config
    origin: Origin
    is_for_another_machine: bool = dataclasses.field(default=False, kw_only=True)
    # For a worker that does not inherit the launcher's environment. A request is never stored.
    secrets: Mapping[str, str] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "secrets", environment_for(self.config.to_values()))

    def simulated(self) -> Self:
        """For a machine without the devices. Graphs for an IPU can be checked anywhere."""
        if self.config.hardware.kind == "ipu":
            return dataclasses.replace(self, is_for_another_machine=True)
        hardware = self.config.hardware.model_copy(update={"simulate": True})
        return dataclasses.replace(
            self, config=self.config.model_copy(update={"hardware": hardware})
        )


@dataclass(frozen=True)
class Check(Request):
    """Prepare the data and trace the task, and write nothing under output_dir."""

    rebuild_cache: bool = False
    folder: RunFolder | None = None  # of a run that goes on from a checkpoint of its own


@dataclass(frozen=True)
class Compile(Request):
    """Compile the train step and report its memory."""


@dataclass(frozen=True)
class Export(Request):
    """Write saved weights as an ONNX model that takes so many rows."""

    weights: Path
    target: Path
    rows: int


@dataclass(frozen=True)
class Train(Request):
    folder: RunFolder
    is_quiet: bool = False  # all output goes to the run's log, and none to the terminal


@dataclass(frozen=True)
class MemoryReport:
    """Per device."""

    peak_memory_bytes: int
    memory_limit_bytes: int
    host_memory_bytes: int
    parameters: int  # of the whole model
    is_lower_bound: bool = False
    is_compiled: bool = True
    tensor_bytes: int = 0  # on the disk, of what the debugger saves

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.memory_limit_bytes


@dataclass(frozen=True)
class Reply:
    problems: Sequence[str] = ()
    failure: str | None = None  # one that the run's own status cannot tell
    data: Mapping[str, Any] | None = None
    code_files: Sequence[str] = ()
    checkpoint_bytes: int = 0
    tensor_bytes: int = 0
    memory: MemoryReport | None = None
    death: str | None = None  # how the worker ended, in place of answering
    is_spent: bool = False  # after an error that nobody expected, it is not to be used again


class Worker(Protocol):
    def ask(self, request: Request) -> Reply: ...

    def send_signal(self, number: int) -> None:
        """Ask it to save and stop."""

    def kill(self) -> None:
        """End it from another thread than the one that is asking."""

    def close(self) -> None: ...
