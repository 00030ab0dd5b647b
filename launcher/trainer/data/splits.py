"""A task's training and held-out examples, real or generated.

A task's methods get copies of an example, so one that changes it in place changes only its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from launcher.config.fields import invalid
from launcher.config.task import TaskSettings
from launcher.errors import InputError
from launcher.tasks.protocol import BaseTask, Example, Examples, overrides
from launcher.trainer.data.copies import call_on_a_copy
from launcher.trainer.data.streams import first_examples, held_out_examples

SAMPLED_EXAMPLES, SAMPLED_BLOCKS = 64, 3


class Stream(IntEnum):
    """Keeps the random numbers for different purposes apart."""

    AUGMENT = 1
    DROPOUT = 2
    EVALUATE = 3
    GENERATE = 4


@dataclass(frozen=True)
class Split:
    """A task's real examples, ready for batching."""

    task: BaseTask
    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def for_epoch(self, epoch: int) -> "Split":
        changing = getattr(self.examples, "for_epoch", None)
        return Split(self.task, changing(epoch)) if changing else self

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The lengths of the blocks in which the examples are stored, if the task gives them."""
        return tuple(map(int, getattr(self.examples, "block_sizes", ())))

    def sample(self, count: int) -> list[int]:
        """Indices from all over the data. Of blocks, which are costly to read, only a few count."""
        rng = np.random.default_rng(0)
        if not (sizes := self.block_sizes):
            return rng.choice(len(self), count, replace=False).tolist()
        ends = np.cumsum(sizes)
        blocks = rng.permutation(len(sizes))[:SAMPLED_BLOCKS]
        within = np.concatenate([np.arange(ends[n] - sizes[n], ends[n]) for n in blocks])
        return sorted(rng.permutation(within)[:count].tolist())

    def example(self, index: int, entropy: Sequence[int]) -> Example:
        def augment(example: Any) -> Example:
            return self.task.augment(example, np.random.default_rng(entropy))

        if not overrides(self.task, "augment"):
            return self.examples[index]
        return call_on_a_copy(augment, self.examples[index], self.task, self.examples)


@dataclass(frozen=True)
class StreamSplit(Split):
    """A training stream. Its `examples` are only its first few, which show what they are like."""

    shards: int


@dataclass(frozen=True)
class GeneratedSplit(Split):
    number: int

    def example(self, index: int, entropy: Sequence[int]) -> Example:
        return self.task.generate(np.random.default_rng([Stream.GENERATE, self.number, index]))


def training_split(task: BaseTask, settings: TaskSettings, is_generated: bool) -> Split:
    if is_generated:
        return GeneratedSplit(task, range(settings.generated_examples), 0)
    examples, shards = _indexed_examples(task, "train"), settings.data_shards or 1
    if examples is None and overrides(task, "stream"):
        split: Split = StreamSplit(task, first_examples(task, shards, SAMPLED_EXAMPLES), shards)
    elif examples is None and not overrides(task, "examples"):
        raise InputError(f"task: {type(task).__name__} has no examples() or stream(); add one")
    elif settings.data_shards and overrides(task, "stream"):
        reason = "examples() gives the training data, so no stream is read in shards; leave it out"
        raise InputError(invalid("task.data_shards", settings.data_shards, reason))
    else:
        split = Split(task, () if examples is None else examples)
    if len(split) == 0:
        raise InputError("task: there are no training examples; check its data")
    if (sizes := split.block_sizes) and (sum(sizes) != len(split) or min(sizes) < 0):
        raise InputError(
            f"task: the block_sizes of its examples add up to {sum(sizes):,}, and there are "
            f"{len(split):,}; list the length of each block, in order"
        )
    return split


def held_out_split(
    task: BaseTask, generated_examples: int | None, limit: int | None
) -> Split | None:
    if generated_examples is not None:
        return GeneratedSplit(task, range(max(generated_examples, 1)), 1)
    if (examples := _indexed_examples(task, "eval")) is None:
        examples = held_out_examples(task, limit)
    return Split(task, examples) if len(examples) else None


def _indexed_examples(task: BaseTask, split: str) -> Examples | None:
    examples = task.examples(split)
    if examples is not None and not all(hasattr(examples, x) for x in ("__len__", "__getitem__")):
        raise InputError(
            f"task: examples() returned a {type(examples).__name__}, which has no length or no "
            "random access; return a list, or return it from stream(self, split, shard, shards)"
        )
    return examples
