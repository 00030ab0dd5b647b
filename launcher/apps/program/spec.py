"""The plan of a run that starts the user's own program."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import ConfigDict

from launcher.config.fields import Key, Positive, invalid
from launcher.config.hardware import Resources
from launcher.config.task import TaskSettings
from launcher.experiment.spec import RunSpec


class ProgramSettings(TaskSettings):
    model_config = ConfigDict(extra="forbid")

    STARTS_A_PROGRAM = True

    grace_seconds: Annotated[Positive, Key.RESUMABLE] = 60.0
    """The time from SIGTERM to SIGKILL when the run is stopped."""


@dataclass(frozen=True)
class ProgramSpec(RunSpec):
    starts_own_ranks = True
    stall_grace_seconds = 15.0

    @property
    def resources(self) -> Resources:
        hardware = self.config.hardware
        resources, processes = hardware.resources(), hardware.processes_per_host
        if processes == "per_device":
            processes = resources.devices_per_host or hardware.devices_per_host or 1
        elif processes and resources.devices == "gpu" and hardware.devices_per_host is None:
            resources = dataclasses.replace(resources, devices_per_host=processes)
        return dataclasses.replace(resources, processes_per_host=processes)

    @property
    def world_size(self) -> int:
        """How many processes the launcher starts. Each may start more."""
        return self.resources.hosts * (self.resources.processes_per_host or 1)

    def process_problems(self) -> Iterator[str]:
        hardware, key = self.config.hardware, "hardware.processes_per_host"
        processes, devices = hardware.processes_per_host, hardware.devices_per_host
        if processes == "per_device" and devices is None and hardware.kind in ("cpu", "gpu"):
            reason = "needs the number of devices; add hardware.devices_per_host=N"
            yield invalid(key, processes, reason, "hardware.devices_per_host")
        elif isinstance(processes, int) and 0 < self.resources.devices_per_host < processes:
            count = self.resources.devices_per_host
            reason = f"each needs a device, and a host has {count}; raise hardware.devices_per_host"
            yield invalid(key, processes, reason, "hardware.devices_per_host")
