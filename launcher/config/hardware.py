"""What every option of the `hardware` group has, and the resources that it asks for."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from launcher.config.fields import Count, Index, Key, Settings

# For each replica, the (host, ordinal on that host) of each of its devices.
Assignment = tuple[tuple[tuple[Index, Index], ...], ...]


def _count_or_word(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    try:
        return handler(value)
    except ValidationError:  # it would have a complaint for each of the two
        raise ValueError("should be a whole number from 1 to 1,024, or per_device") from None


ProcessCount = Annotated[
    Annotated[Count, Field(le=1024)] | Literal["per_device"], WrapValidator(_count_or_word)
]


@dataclass(frozen=True)
class Resources:
    """What a run needs of a cluster."""

    hosts: int
    devices: str  # cpu, gpu, tpu or ipu
    devices_per_host: int  # 0 on CPUs, whose virtual devices cost nothing
    generation: str | None = None  # of a TPU slice
    topology: str | None = None
    processes_per_host: int | None = None  # None is one, which may start more by itself


class HardwareSettings(Settings):
    kind: Annotated[str, Key.OF_THE_WEIGHTS]
    hosts: Annotated[Count | None, Key.OF_THE_WEIGHTS | Key.PER_OPTION] = None
    """Processes, each with its own devices; null is 1, or the MPI size."""
    devices_per_host: Annotated[Count | None, Key.OF_THE_WEIGHTS | Key.PER_OPTION] = None
    """null is as many as the plan needs."""
    processes_per_host: Annotated[ProcessCount | None, Key.PER_OPTION] = None
    """For a script or a Hydra app: ranks to start on each host, or per_device; null starts one
    process, which may start its own."""
    assignment: Annotated[Assignment | None, Key.TRAINER_ONLY | Key.PER_OPTION] = None
    """[host, ordinal] for each device of each replica; null counts up."""
    simulate: Annotated[bool, Key.OF_THE_WEIGHTS | Key.PER_OPTION] = False
    """Run this plan on virtual CPU devices."""

    def resources(self) -> Resources:
        """Those that the keys state. What they leave open is one host, with one device."""
        devices = "cpu" if self.simulate else self.kind
        return Resources(
            self.hosts or 1, devices, (self.devices_per_host or 1) * (devices != "cpu")
        )
