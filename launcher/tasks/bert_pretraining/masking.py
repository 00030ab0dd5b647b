"""From a pair of token sequences to a masked example."""

from dataclasses import dataclass

import numpy as np

from launcher.tasks.bert.vocabulary import Vocabulary
from launcher.tasks.protocol import Example


@dataclass(frozen=True)
class Masking:
    vocabulary: Vocabulary
    sequence_length: int
    mask_fraction: float
    mask_tokens: int | None

    @property
    def window_length(self) -> int:
        """The room for text beside [CLS] and two [SEP]."""
        return self.sequence_length - 3

    @property
    def slots(self) -> int:
        return self.mask_tokens or self.predictions_for(self.window_length)

    def predictions_for(self, text_length: int) -> int:
        return min(max(round(self.mask_fraction * text_length), 1), self.mask_tokens or text_length)

    def example(
        self, first: np.ndarray, second: np.ndarray, is_random: bool, rng: np.random.Generator
    ) -> Example:
        vocabulary = self.vocabulary
        pair = vocabulary.pair(first, second, self.sequence_length)
        tokens, separator, length = pair["tokens"], len(first) + 1, int(pair["length"])

        count = self.predictions_for(length - 3)
        chosen = 1 + np.sort(rng.permutation(length - 3)[:count])
        chosen += chosen >= separator
        positions, labels = np.zeros((2, self.slots), np.int32)
        positions[:count], labels[:count] = chosen, tokens[chosen]

        # Of the chosen tokens, 80% become [MASK], 10% a random token, and 10% stay.
        draws = rng.random(count)
        others = np.where(draws < 0.9, rng.integers(len(vocabulary), size=count), tokens[chosen])
        tokens[chosen] = np.where(draws < 0.8, vocabulary.mask, others)
        return pair | {
            "masked_positions": positions,
            "masked_labels": labels,
            "masked_count": np.int32(count),
            "is_random_next": np.int32(is_random),
        }
