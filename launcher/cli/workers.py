"""Choosing the worker for a plan, and joining an MPI job that the user started."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from launcher.clusters.mpi.job import MpiJob
from launcher.config.cluster import Mpi
from launcher.errors import InputError
from launcher.experiment.spec import RunSpec
from launcher.workers.allocation import Allocation, allocate
from launcher.workers.mpi_group import MpiGroup, is_under_mpiexec
from launcher.workers.pool import Pool
from launcher.workers.requests import Worker
from launcher.workers.worker_process import WorkerProcess

if TYPE_CHECKING:
    from launcher.clusters.mpi.ranks import Ranks


@functools.cache
def joined_group() -> MpiGroup | None:
    return MpiGroup() if is_under_mpiexec() else None


@functools.cache
def joined_ranks() -> "Ranks | None":
    if (process_group := joined_group()) is None:
        return None
    from launcher.clusters.mpi.ranks import Ranks

    return Ranks(process_group)


def joined_hosts() -> int | None:
    return process_group.size if (process_group := joined_group()) else None


def make_pool(specs: Sequence[RunSpec], runs: int) -> Pool:
    """For so many runs, whose plans are like these."""
    workers = getattr(specs[0].config.cluster, "workers", 1)
    if workers > 1 and joined_group():
        raise InputError("cluster.workers: under mpiexec the ranks are one worker; leave it out")
    needs = (spec.resources for spec in specs)
    gpus = max(x.hosts * x.devices_per_host if x.devices == "gpu" else 0 for x in needs)
    # Shares stay the same size however few runs are left, so that a resume changes no result.
    return Pool(allocate(workers, gpus)[:runs], start_worker)


def start_worker(spec: RunSpec, allocation: Allocation) -> Worker:
    resources, cluster = spec.resources, spec.config.cluster
    if (process_group := joined_group()) and (ranks := joined_ranks()):
        if resources.hosts != process_group.size:
            raise InputError(
                f"hardware.hosts={resources.hosts}: "
                f"mpiexec started {process_group.size} processes, and each "
                f"is one host; use -n {resources.hosts}, or hardware.hosts={process_group.size}"
            )
        return ranks
    if isinstance(cluster, Mpi):
        return MpiJob(cluster, resources.hosts, allocation)
    if resources.hosts > 1 and resources.devices != "cpu" and not spec.starts_own_ranks:
        raise InputError(
            f"cluster=local: starts one process, and the hardware has {resources.hosts} hosts; use "
            "another cluster, or hardware.simulate=true"
        )
    return WorkerProcess(allocation)
