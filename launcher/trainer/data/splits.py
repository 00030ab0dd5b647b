"""A task's training and held-out examples, real or generated."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from launcher.config.task import TaskSettings
from launcher.errors import InputError
from launcher.tasks.protocol import Example, Examples, Task, overrides
from launcher.trainer.data.copies import call_on_a_copy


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

    def for_epoch(self, epoch: int) -> "Split":
        changing = getattr(self.examples, "for_epoch", None)
        return Split(self.task, changing(epoch)) if changing else self

    def example(self, index: int, entropy: Sequence[int]) -> Example:
        def augment(example: Any) -> Example:
            return self.task.augment(example, np.random.default_rng(entropy))

        if not overrides(self.task, "augment"):
            return self.examples[index]
        return call_on_a_copy(augment, self.examples[index], self.task)


@dataclass(frozen=True)
class GeneratedSplit(Split):
    number: int

    def example(self, index: int, entropy: Sequence[int]) -> Example:
        return self.task.generate(np.random.default_rng([Stream.GENERATE, self.number, index]))


def training_split(task: Task, settings: TaskSettings, is_generated: bool) -> Split:
    if is_generated:
        return GeneratedSplit(task, range(settings.generated_examples), 0)
    if (examples := task.examples("train")) is None or len(examples) == 0:
        raise InputError("task: there are no training examples; check its data")
    return Split(task, examples)


def held_out_split(task: Task, generated_examples: int | None) -> Split | None:
    if generated_examples is not None:
        return GeneratedSplit(task, range(max(generated_examples, 1)), 1)
    examples = task.examples("eval")
    return Split(task, examples) if examples is not None and len(examples) else None
