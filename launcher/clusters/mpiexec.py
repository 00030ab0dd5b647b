"""The launcher under the user's own mpiexec: rank 0 carries out the command, with all as workers.

Every command asks, so nothing slow is imported until there is such a job.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from launcher.errors import InputError
from launcher.workers.mpi_group import MpiGroup, is_under_mpiexec

if TYPE_CHECKING:
    from launcher.clusters.mpi.ranks import Ranks


@functools.cache
def _joined_ranks() -> "Ranks | None":
    if not is_under_mpiexec():
        return None
    process_group = MpiGroup()
    from launcher.clusters.mpi.ranks import Ranks

    return Ranks(process_group)


def joined_hosts() -> int | None:
    """The number of processes that mpiexec has started, or None without one."""
    return ranks.process_group.size if (ranks := _joined_ranks()) else None


def joined_worker(hosts: int) -> "Ranks | None":
    """All the ranks, as the worker for a run on so many hosts. None without mpiexec."""
    if (size := joined_hosts()) not in (None, hosts):
        raise InputError(
            f"hardware.hosts={hosts}: mpiexec started {size} processes, and each is one host; "
            f"use -n {hosts}, or hardware.hosts={size}"
        )
    return _joined_ranks()


@contextmanager
def leading() -> Iterator[bool]:
    """Yield whether this process is to carry out the command. Other ranks first serve rank 0."""
    if (ranks := _joined_ranks()) is None:
        yield True
    elif ranks.process_group.is_leader:
        try:
            yield True
        finally:
            ranks.dismiss()
    else:
        ranks.follow()
        yield False
