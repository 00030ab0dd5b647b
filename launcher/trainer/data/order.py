"""Which examples a step trains on. It follows from the seed and the step, so it needs no saving."""

import functools
from dataclasses import dataclass

import numpy as np

FEISTEL_ROUNDS = 6
# Permuting a few indices takes as long as permuting thousands, so steps share the work.
EXAMPLES_AT_ONCE = 4096


@dataclass(frozen=True)
class DataOrder:
    """The order of the examples in each epoch.

    An epoch leaves out the examples that do not fill a batch; shuffled, others each time. With
    `train.drop_remainder=false`, the epoch's first examples fill its last batch up.

    Examples that are stored in blocks are shuffled in two stages: the blocks, and then the examples
    within each window of so many blocks.
    """

    examples: int
    global_batch: int
    seed: int
    shuffle: bool
    steps_per_epoch: int
    block_sizes: tuple[int, ...] = ()
    window: int = 1

    def indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        steps = max(min(EXAMPLES_AT_ONCE // self.global_batch, self.steps_per_epoch), 1)
        stretch, offset = divmod(position, steps)
        return _batches(self, epoch, stretch * steps, steps)[offset].copy()


@functools.lru_cache(maxsize=4)
def _batches(order: DataOrder, epoch: int, position: int, steps: int) -> np.ndarray:
    size = order.global_batch
    indices = (position * size + np.arange(steps * size)) % order.examples
    if order.shuffle and order.block_sizes:
        indices = _permute_by_blocks(indices, order, epoch)
    elif order.shuffle:
        indices = permute(indices, order.examples, (order.seed, epoch))
    return indices.reshape(steps, size)


def _permute_by_blocks(places: np.ndarray, order: DataOrder, epoch: int) -> np.ndarray:
    sizes = np.array(order.block_sizes)
    blocks = permute(np.arange(len(sizes)), len(sizes), (order.seed, epoch))
    starts = np.concatenate([[0], np.cumsum(sizes[blocks])])  # in the shuffled row of blocks
    bounds = np.append(starts[: -1 : order.window], order.examples)
    windows, moved = np.searchsorted(bounds, places, "right") - 1, np.empty_like(places)
    for window in np.unique(windows).tolist():
        (start, stop), is_in = bounds[window : window + 2].tolist(), windows == window
        seed = order.seed, epoch, window + 1
        moved[is_in] = start + permute(places[is_in] - start, stop - start, seed)
    turns = np.searchsorted(starts, moved, "right") - 1
    return (np.cumsum(sizes) - sizes)[blocks[turns]] + moved - starts[turns]


def permute(indices: np.ndarray, size: int, seed: tuple[int, ...]) -> np.ndarray:
    """Entries of a random permutation of range(size), which is never held in memory.

    A Feistel network permutes the next power of four. Results beyond `size` go through it again.
    """
    half_bits = max((size - 1).bit_length() + 1, 2) // 2
    mask = (1 << half_bits) - 1
    keys = np.random.SeedSequence(seed).generate_state(FEISTEL_ROUNDS, np.uint64)

    def encrypt(values: np.ndarray) -> np.ndarray:
        left, right = values >> half_bits, values & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (64 - half_bits))
        return (left << half_bits) | right

    result = encrypt(indices.astype(np.uint64))
    while (is_beyond := result >= size).any():
        result[is_beyond] = encrypt(result[is_beyond])
    return result.astype(np.int64)
