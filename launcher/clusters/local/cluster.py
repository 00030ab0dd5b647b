"""`cluster=local`: worker processes on this machine."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from launcher.clusters.protocol import Cluster
from launcher.config.cluster import ClusterSettings
from launcher.config.fields import Count, Key
from launcher.config.schema import Config
from launcher.errors import InputError, Problem
from launcher.experiment.spec import RunSpec
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Worker


class LocalSettings(ClusterSettings):
    kind: Literal["local"]
    workers: Annotated[Count, Field(le=1024), Key.WHOLE_SWEEP] = 1
    """Points of a sweep that run side by side, each on its own cores or GPUs."""

    def problems(self, config: Config) -> Iterator[str]:
        if self.workers > 1 and config.hardware.kind == "tpu" and not config.hardware.simulate:
            yield Problem(
                "cluster.workers: one process takes a whole TPU host; use cluster.workers=1",
                "cluster.workers",
            )

    @property
    def local_workers(self) -> int:
        return self.workers


class LocalCluster(Cluster):
    schema = LocalSettings

    def start_worker(self, spec: RunSpec, allocation: Allocation) -> Worker:
        resources = spec.resources
        if resources.hosts > 1 and resources.devices != "cpu" and not spec.starts_own_ranks:
            raise InputError(
                f"cluster=local: starts one process, and the hardware has {resources.hosts} hosts; "
                "use another cluster, or hardware.simulate=true"
            )
        return super().start_worker(spec, allocation)
