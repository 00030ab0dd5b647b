"""Which of XLA's errors are faults of the machine, which another start may escape."""

import re

import jax

from launcher.wording import first_line

# XLA gives its status code and its cause only as text.
# RESOURCE_EXHAUSTED is not here: the same run would run out of memory again.
SIGNS = re.compile(
    r"^(ABORTED|DATA_LOSS|DEADLINE_EXCEEDED|UNAVAILABLE)\b"
    r"|ECC|NCCL|CUDA_ERROR_(LAUNCH_TIMEOUT|NO_DEVICE|SYSTEM|UNKNOWN)"
)


def machine_fault(error: Exception) -> str | None:
    """The reason to record, if the machine is to blame."""
    message = first_line(error)
    reason = f"{type(error).__name__}: {message}"
    # The CPU's collectives fail with a ValueError too.
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "Gloo" in message:
        return f"it lost another rank, which has probably died ({reason})"
    if isinstance(error, jax.errors.JaxRuntimeError) and SIGNS.search(message):
        return reason
    return None
