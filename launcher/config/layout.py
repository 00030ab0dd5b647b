"""Schemas of the groups that say where a run goes: `execution_mode`, `hardware`, `cluster`."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.config.fields import Count, Positive, Settings


class Replicated(Settings):
    kind: Literal["replicated"]


class Cpu(Settings):
    kind: Literal["cpu"]


class Gpu(Settings):
    kind: Literal["gpu"]
    devices_per_host: Count = 1


class Local(Settings):
    kind: Literal["local"]
    lease_seconds: Annotated[Positive, Field(ge=1)] = 30.0
