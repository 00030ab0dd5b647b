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
    """

    examples: int
    global_batch: int
    seed: int
    shuffle: bool
    steps_per_epoch: int

    def indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        steps = max(min(EXAMPLES_AT_ONCE // self.global_batch, self.steps_per_epoch), 1)
        stretch, offset = divmod(position, steps)
        return _batches(self, epoch, stretch * steps, steps)[offset].copy()


@functools.lru_cache(maxsize=4)
def _batches(order: DataOrder, epoch: int, position: int, steps: int) -> np.ndarray:
    size = order.global_batch
    indices = (position * size + np.arange(steps * size)) % order.examples
    if order.shuffle:
        indices = permute(indices, order.examples, (order.seed, epoch))
    return indices.reshape(steps, size)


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
