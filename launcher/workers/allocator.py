"""Keeping freed memory for the next step.

On a CPU each step allocates its temporaries anew. Left alone, glibc hands a large block back to the
kernel every time, and faulting it in again takes a third of a small model's step.
"""

import ctypes

# From malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
LARGEST_KEPT_BYTES = 2**30


def keep_freed_memory() -> None:
    """Before any thread starts: only the main arena can hold large blocks."""
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BYTES):  # an older glibc refuses so much
        mallopt(M_TRIM_THRESHOLD, LARGEST_KEPT_BYTES)
        mallopt(M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """What a compile leaves behind is in pieces too small for a step to use."""
    ctypes.CDLL(None).malloc_trim(0)
