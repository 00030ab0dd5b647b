"""Tuning the C allocator and Python's garbage collector for a worker.

On a CPU each step allocates its temporaries anew. Left alone, glibc hands a large block back to the
kernel every time, and faulting it in again takes a third of a small model's step.
"""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# From malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
LARGEST_KEPT_BYTES = 2**30
# A kept block may be split between two steps, and then stays beside its successor. That is too
# wasteful for a rank of a model that no one host can hold.
LARGEST_KEPT_BYTES_OF_A_RANK = 2**28


def keep_freed_memory(is_one_of_many: bool = False) -> None:
    """Before any thread starts: only the main arena can hold large blocks."""
    mallopt = ctypes.CDLL(None).mallopt
    largest = LARGEST_KEPT_BYTES_OF_A_RANK if is_one_of_many else LARGEST_KEPT_BYTES
    if mallopt(M_MMAP_THRESHOLD, largest):  # an older glibc refuses so much
        mallopt(M_TRIM_THRESHOLD, -1)  # never, as each replica frees a block at every step
        mallopt(M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """What a compile or a start leaves behind is in pieces too small for a step to use."""
    ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def rare_collections() -> Iterator[None]:
    """For importing and tracing, which make many objects and little garbage.

    At its usual pace the collector walks them over and over, for a quarter of the time.
    """
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
