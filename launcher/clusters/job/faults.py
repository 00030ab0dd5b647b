"""Telling a fault of the machine, which another start may escape, from one in the user's code."""

import errno
import re

from launcher.clusters.job.hosts import SILENT_HOST
from launcher.clusters.job_script import START_AGAIN

# Running out of memory is not here: the same run would do so again.
SIGNS = (
    r"JaxRuntimeError: (ABORTED|DATA_LOSS|DEADLINE_EXCEEDED|UNAVAILABLE)\b",
    r"JaxRuntimeError: .*(ECC|NCCL|CUDA_ERROR_(LAUNCH_TIMEOUT|NO_DEVICE|SYSTEM|UNKNOWN))",
    rf"OSError: \[Errno ({errno.EIO}|{errno.ESTALE}|{errno.ENOTCONN})\]",
    r"hardware: .* but JAX found",
    r"it lost another rank",
    r"the worker was killed by SIGBUS",
    rf"(rank \d+ of )?the script exited with status {START_AGAIN}\b",
    SILENT_HOST,
)


def is_machine_fault(reason: str) -> bool:
    return re.match(rf"(rank \d+: )?({'|'.join(SIGNS)})", reason) is not None
