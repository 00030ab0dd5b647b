"""Which examples a step trains on. It follows from the seed and the step, so it needs no saving."""

from dataclasses import dataclass

import numpy as np

FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class DataOrder:
    """An epoch leaves out the examples that do not fill a batch; shuffled, others each time.

    Unless they are to be kept: then the epoch's first examples fill its last batch up.
    """

    examples: int
    global_batch: int
    seed: int
    shuffle: bool
    steps_per_epoch: int

    def indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        indices = (position * self.global_batch + np.arange(self.global_batch)) % self.examples
        return permute(indices, self.examples, (self.seed, epoch)) if self.shuffle else indices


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
