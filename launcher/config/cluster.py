"""Schemas of the `cluster` group."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.config.fields import Count, Positive, Settings, Text, Texts


class ClusterSettings(Settings):
    kind: str
    lease_seconds: Annotated[Positive, Field(ge=1)] = 30.0
    stall_seconds: Annotated[Positive, Field(ge=1)] | None = 3600.0


class Local(ClusterSettings):
    kind: Literal["local"]
    workers: Annotated[Count, Field(le=1024)] = 1


class Mpi(ClusterSettings):
    kind: Literal["mpi"]
    mpiexec: Text | None = None
    arguments: Texts = ()
