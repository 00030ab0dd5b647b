"""A task's training and held-out examples, real or generated."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from launcher.config.task import TaskSettings
from launcher.errors import InputError
from launcher.tasks.protocol import Example, Examples, Task


class Stream(IntEnum):
    """Keeps the random numbers for different purposes apart."""

    AUGMENT = 1
    DROPOUT = 2
    EVALUATE = 3
    GENERATE = 4


@dataclass(frozen=True)
class Split:
    """A task's real examples, ready for batching."""

    task: Task
    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def example(self, index: int, entropy: Sequence[int]) -> Example:
        return self.task.augment(self.examples[index], np.random.default_rng(entropy))


@dataclass(frozen=True)
class GeneratedSplit(Split):
    number: int

    def example(self, index: int, entropy: Sequence[int]) -> Example:
        return self.task.generate(np.random.default_rng([Stream.GENERATE, self.number, index]))


def load_splits(
    task: Task, settings: TaskSettings, is_generated: bool
) -> tuple[Split, Split | None]:
    """The training examples, and the held-out ones if there are any."""
    if is_generated:
        size = settings.generated_examples
        held_out = GeneratedSplit(task, range(max(size // 8, 1)), 1)
        return GeneratedSplit(task, range(size), 0), held_out
    training, held = task.examples("train"), task.examples("eval")
    if training is None or len(training) == 0:
        raise InputError("task: there are no training examples; check its data")
    return Split(task, training), Split(task, held) if held is not None and len(held) else None
