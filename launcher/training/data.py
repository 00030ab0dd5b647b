"""From a task's examples to batches on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import jax
import numpy as np

from launcher.config.task import TaskSettings
from launcher.errors import InputError
from launcher.plan.batch import BatchPlan
from launcher.runners.parameters import path_name
from launcher.runners.protocol import Batch
from launcher.tasks.protocol import Example, Examples, Task
from launcher.training.order import DataOrder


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


def load_splits(task: Task, settings: TaskSettings) -> tuple[Split, Split | None]:
    """The training examples, and the held-out ones if there are any."""
    if settings.data != "files":
        size = settings.generated_examples
        held_out = GeneratedSplit(task, range(max(size // 8, 1)), 1)
        return GeneratedSplit(task, range(size), 0), held_out
    training, held = task.examples("train"), task.examples("eval")
    if training is None or len(training) == 0:
        raise InputError("task: there are no training examples; check its data")
    return Split(task, training), Split(task, held) if held is not None and len(held) else None


class Batcher:
    """Stacks examples, and holds them all to the shapes of the first."""

    def __init__(self, task: Task, first: Example, batch: BatchPlan) -> None:
        self._task, self._batch = task, batch
        if not isinstance(first, dict):
            raise InputError(f"task: an example should be a dict, not a {type(first).__name__}")
        self._form: Any
        paths_and_leaves, self._form = jax.tree.flatten_with_path(self._entry(first), _is_field)
        self._names = [path_name(path[1:]) for path, _ in paths_and_leaves]
        self._leaves = [np.asarray(leaf) for _, leaf in paths_and_leaves]
        self.example = jax.tree.map(lambda leaf: leaf[0], self._stack([first], _no_keys(1), 1))

    def for_training(self, split: Split, order: DataOrder, steps: range) -> Batch:
        """A short call is filled up with copies of its last step, which the device skips."""
        batches = [self._for_step(split, order, step) for step in steps]
        batches += batches[-1:] * (self._batch.device_iterations - len(steps))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *batches)

    def for_evaluation(self, split: Split, indices: range) -> tuple[list[Example], Batch]:
        # The seed plays no part, so that all runs are scored on the same masked words.
        examples = [split.example(index, [Stream.EVALUATE, index]) for index in indices]
        size = self._batch.global_size
        filled = examples + examples[-1:] * (size - len(examples))
        keys = np.stack([np.zeros(size), indices.start + np.arange(size)], 1).astype(np.uint32)
        batch = self._in_passes(self._stack(filled, keys, len(examples)))
        return examples, jax.tree.map(lambda leaf: leaf[None], batch)

    def _for_step(self, split: Split, order: DataOrder, step: int) -> Batch:
        examples = [
            split.example(int(index), [Stream.AUGMENT, order.seed, step, place])
            for place, index in enumerate(order.indices(step))
        ]
        words = np.random.SeedSequence([Stream.DROPOUT, order.seed, step])
        keys = words.generate_state(2 * len(examples)).reshape(-1, 2)
        return self._in_passes(self._stack(examples, keys, len(examples)))

    def _in_passes(self, batch: Batch) -> Batch:
        passes = self._batch.accumulation
        return jax.tree.map(lambda leaf: leaf.reshape(passes, -1, *leaf.shape[1:]), batch)

    def _entry(self, example: Example) -> tuple[Example, dict[str, float]]:
        return example, {name: float(count) for name, count in self._task.counts(example).items()}

    def _stack(self, examples: list[Example], keys: np.ndarray, real_count: int) -> Batch:
        try:
            rows = [self._form.flatten_up_to(self._entry(example)) for example in examples]
        except ValueError as error:
            raise InputError(f"task: every example needs the same fields: {error}") from None
        columns = map(_stack_field, self._names, self._leaves, zip(*rows, strict=True))
        fields, counts = self._form.unflatten(columns)
        return Batch(fields, counts, keys, np.arange(len(examples)) < real_count)


def _no_keys(count: int) -> np.ndarray:
    return np.zeros((count, 2), np.uint32)


def _is_field(node: Any) -> bool:
    """A list of numbers is one field, not many."""
    return isinstance(node, list)


def _stack_field(name: str, first: np.ndarray, values: Sequence[Any]) -> np.ndarray:
    for value in values:
        if np.shape(value) != first.shape:
            raise InputError(
                f"task: the field {name} has shape {np.shape(value)} in one example and "
                f"{first.shape} in another; pad it to one shape"
            )
    stacked = np.array(values)
    if stacked.dtype.kind in "OSU":
        raise InputError(f"task: the field {name} is not numeric; leave it out of the example")
    narrow = stacked.astype(jax.dtypes.canonicalize_dtype(first.dtype), copy=False)
    if narrow.dtype.kind != "f" and narrow is not stacked and (narrow != stacked).any():
        lost = stacked[narrow != stacked][0]
        raise InputError(f"task: the field {name} holds {lost}, which {narrow.dtype} cannot")
    return narrow
