"""Schemas of XLA's options in the `hardware` group, and how a TPU slice is divided among hosts."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from launcher.config.fields import Key, Positive, Text, invalid
from launcher.config.hardware import HardwareSettings, Resources
from launcher.errors import InputError


class XlaHardware(HardwareSettings):
    memory_gib: Positive | None = None
    """The limit per device for plan --compile."""
    peak_tflops: Positive | None = None
    """Per device, to log the utilisation."""


class Cpu(XlaHardware):
    kind: Literal["cpu"]


class Gpu(XlaHardware):
    kind: Literal["gpu"]
    model: Annotated[
        Literal["a100_40", "a100_80", "h100", "h200", "b200"] | None, Key.OF_THE_WEIGHTS
    ] = None
    """A100_40, a100_80, h100, h200 or b200, to compile without the GPU; null takes any."""
    deterministic: Annotated[bool, Key.TRAINER_ONLY] = True
    """false is faster, and gives up bit-identical repeats and resumes."""


class Tpu(XlaHardware):
    kind: Literal["tpu"]
    generation: Annotated[Literal["v4", "v5e", "v5p", "v6e"], Key.OF_THE_WEIGHTS]
    """v4, v5e, v5p or v6e."""
    topology: Annotated[Text, Key.OF_THE_WEIGHTS]
    """The slice, in chips."""

    def resources(self) -> Resources:
        box = Slice.of(self)
        if self.simulate:
            return Resources(box.hosts, "cpu", 0, box.generation, box.topology)
        return Resources(box.hosts, self.kind, box.chips_per_host, box.generation, box.topology)


Coordinates = tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    device_kind: str
    axes: int
    memory_gib: float  # what the compiler lets one program use
    peak_tflops: float  # in bfloat16


GENERATIONS = {
    "v4": Generation("TPU v4", 3, 30.75, 275),
    "v5e": Generation("TPU v5 lite", 2, 15.75, 197),
    "v5p": Generation("TPU v5", 3, 95.74, 459),
    "v6e": Generation("TPU v6 lite", 2, 31.25, 920),
}


@dataclass(frozen=True)
class Slice:
    """A box of chips, in which each host has a smaller box. Both are given along x, y and z."""

    generation: str
    topology: str
    bounds: Coordinates
    host_bounds: Coordinates

    @classmethod
    def of(cls, settings: Tpu) -> Self:
        axes = GENERATIONS[settings.generation].axes
        topology = settings.topology.lower()
        is_box = re.fullmatch(r"[1-9]\d{0,2}" + r"x[1-9]\d{0,2}" * (axes - 1), topology)
        bounds = (*map(int, topology.split("x")), 1)[:3] if is_box else (0, 0, 0)
        # Two-dimensional slices of up to 8 chips fit one host, unless the user says otherwise.
        is_split = (settings.hosts or 1) > 1 or settings.devices_per_host == 4
        is_one_host = axes == 2 and bounds in ((1, 1, 1), (2, 4, 1)) and not is_split
        host_bounds = bounds if is_one_host else (2, 2, 1)
        if not is_box or any(size % part for size, part in zip(bounds, host_bounds, strict=True)):
            example = "1x1, 2x4 or 4x4" if axes == 2 else "2x2x1 or 2x2x4"
            raise InputError(
                invalid(
                    "hardware.topology",
                    settings.topology,
                    f"is no {settings.generation} slice; write one such as {example}",
                )
            )
        return cls(settings.generation, topology, bounds, host_bounds)

    @property
    def chips_per_host(self) -> int:
        return math.prod(self.host_bounds)

    @property
    def hosts(self) -> int:
        return math.prod(self.bounds) // self.chips_per_host

    def locate(self, chip: Coordinates) -> tuple[int, int]:
        """A chip's host and its ordinal there. Both are counted with x fastest, as libtpu does."""
        host = ordinal = 0
        for axis in (2, 1, 0):
            size = self.host_bounds[axis]
            host = host * (self.bounds[axis] // size) + chip[axis] // size
            ordinal = ordinal * size + chip[axis] % size
        return host, ordinal

    def path(self, devices_per_replica: int) -> list[tuple[int, int]]:
        """The chips in an order in which each stage of a replica is next to the one before."""
        if devices_per_replica > self.chips_per_host:
            return [self.locate(chip) for chip in _snake(self.bounds)]
        # Along the long side first, so that the path also closes into a ring.
        width, length, _ = self.host_bounds
        ring = [self.locate((x, y, 0))[1] for y, x in _snake((length, width))]
        return list(itertools.product(range(self.hosts), ring))


def _snake(bounds: Coordinates) -> Iterator[Coordinates]:
    """Back and forth along the first axis, taking one step along a later one in between."""
    if not bounds:
        yield ()
        return
    for turn, rest in enumerate(_snake(bounds[1:])):
        for first in range(bounds[0])[:: -1 if turn % 2 else 1]:
            yield first, *rest
