"""Sharing out this machine's cores and GPUs among workers."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from launcher.errors import InputError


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


def allocate(workers: int, gpus_each: int) -> list[Allocation]:
    """An allocation for each worker, all of one size, since a result's last bits depend on it."""
    if workers == 1:
        return [Allocation()]
    cores, gpus = sorted(os.sched_getaffinity(0)), _visible_gpus() if gpus_each else []
    if len(gpus) < workers * gpus_each:
        raise InputError(
            f"cluster.workers={workers}: with {gpus_each} each they need {workers * gpus_each} "
            f"GPUs, and {len(gpus)} are visible; use cluster.workers={len(gpus) // gpus_each or 1}"
        )
    size, allocations = max(len(cores) // workers, 1), []
    for number in range(workers):
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(size))}
        if gpus_each:
            own = gpus[number * gpus_each : (number + 1) * gpus_each]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        first = number * size % len(cores)
        allocations.append(Allocation(cores[first : first + size], environment))
    return allocations


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        listed = "" if answer.returncode else answer.stdout
    return (listed or "").replace(",", " ").split()
