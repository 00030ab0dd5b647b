"""Schemas of the `hardware` group."""

from typing import Literal

from launcher.config.fields import Count, Index, Positive, Settings, Text

# For each replica, the (host, ordinal on that host) of each of its devices.
Assignment = tuple[tuple[tuple[Index, Index], ...], ...]


class HardwareSettings(Settings):
    kind: str
    hosts: Count | None = None
    devices_per_host: Count | None = None
    assignment: Assignment | None = None
    simulate: bool = False


class XlaHardware(HardwareSettings):
    memory_gib: Positive | None = None
    peak_tflops: Positive | None = None


class Cpu(XlaHardware):
    kind: Literal["cpu"]


class Gpu(XlaHardware):
    kind: Literal["gpu"]


class Tpu(XlaHardware):
    kind: Literal["tpu"]
    generation: Literal["v4", "v5e", "v5p", "v6e"]
    topology: Text


class Ipu(HardwareSettings):
    kind: Literal["ipu"]
    hosts: Literal[1] = 1
