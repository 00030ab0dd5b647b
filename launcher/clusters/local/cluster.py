"""`cluster=local`: worker processes on this machine."""

from typing import Literal

from launcher.clusters.protocol import Cluster
from launcher.config.cluster import SideBySide
from launcher.errors import InputError
from launcher.experiment.spec import RunSpec
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Worker


class LocalSettings(SideBySide):
    kind: Literal["local"]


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
