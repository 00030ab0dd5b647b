"""Reading examples that are stored in blocks, such as Parquet's row groups, a block at a time."""

import bisect
import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

from launcher.tasks.protocol import Examples


class BlockCache:
    """Holds the blocks of the window that is being shuffled, and of its neighbour.

    A block is read from first row to last, so the task's own reader needs to remember only one.
    """

    def __init__(self, examples: Examples, block_sizes: Sequence[int], window: int) -> None:
        self._examples, self._block_sizes, self._window = examples, block_sizes, window
        self._starts = [0, *itertools.accumulate(block_sizes)]
        self._block = functools.lru_cache(maxsize=2 * window)(self._read)
        self.for_epoch = functools.lru_cache(maxsize=2)(self._for_epoch)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self._starts, index) - 1
        with self._lock:
            return self._block(number)[index - self._starts[number]]

    def _read(self, number: int) -> list[Any]:
        return [self._examples[index] for index in range(*self._starts[number : number + 2])]

    def _for_epoch(self, epoch: int) -> "BlockCache":
        changing = getattr(self._examples, "for_epoch", None)
        return BlockCache(changing(epoch), self._block_sizes, self._window) if changing else self
