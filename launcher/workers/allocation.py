"""Sharing out this machine's cores and GPUs among workers."""

import math
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from launcher.errors import InputError

# The share of a GPU's memory that JAX takes at its start, and the variables that set it.
JAX_MEMORY_FRACTION = 0.75
FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class Allocation:
    """One worker's cores and variables. With no cores named, it has the whole machine."""

    cores: Sequence[int] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    def with_environment(self, more: Mapping[str, str]) -> "Allocation":
        return Allocation(self.cores, {**self.environment, **more})

    @contextmanager
    def for_children(self) -> Iterator[dict[str, str]]:
        """A child inherits this thread's cores, so it has them before XLA sizes its pools."""
        own = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cores or own)
        try:
            yield {**os.environ, **self.environment}
        finally:
            os.sched_setaffinity(0, own)


def allocate(workers: int, gpus_each: int, sharing: int = 1) -> list[Allocation]:
    """An allocation for each worker, all of one size, since a result's last bits depend on it.

    `sharing` workers get the same GPUs.
    """
    if workers == 1:
        return [Allocation()]
    cores, gpus = sorted(os.sched_getaffinity(0)), visible_gpus() if gpus_each else []
    if len(gpus) < (groups := math.ceil(workers / sharing)) * gpus_each:
        fitting = len(gpus) // gpus_each * sharing or 1
        raise InputError(
            f"cluster.workers={workers}: with {gpus_each} each they need {groups * gpus_each} "
            f"GPUs, and {len(gpus)} are visible; use cluster.workers={fitting}, or share them "
            "with cluster.runs_per_gpu"
        )
    size, allocations = max(len(cores) // workers, 1), []
    for number in range(workers):
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(size))}
        if gpus_each:
            group = number % groups
            own = gpus[group * gpus_each : (group + 1) * gpus_each]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        if sharing > 1 and not any(map(os.environ.get, FRACTION_VARIABLES)):
            environment[FRACTION_VARIABLES[-1]] = f"{JAX_MEMORY_FRACTION / sharing:.3g}"
        first = number * size % len(cores)
        allocations.append(Allocation(cores[first : first + size], environment))
    return allocations


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        listed = "" if answer.returncode else answer.stdout
    return (listed or "").replace(",", " ").split()
