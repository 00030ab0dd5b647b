"""Schemas of the `hardware` group."""

from typing import Annotated, Literal

from launcher.config.fields import Key, Positive
from launcher.config.hardware import HardwareSettings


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
