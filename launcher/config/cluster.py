"""Schemas of the `cluster` group."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.config.fields import Positive, Settings, Text, Texts


class ClusterSettings(Settings):
    kind: str
    lease_seconds: Annotated[Positive, Field(ge=1)] = 30.0


class Local(ClusterSettings):
    kind: Literal["local"]


class Mpi(ClusterSettings):
    kind: Literal["mpi"]
    mpiexec: Text | None = None
    arguments: Texts = ()
