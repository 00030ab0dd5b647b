"""Scoring the held-out data, and deciding when to stop early."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from launcher.config.schema import EvalSettings
from launcher.errors import InputError, nearest
from launcher.runners.protocol import Batch
from launcher.tasks.protocol import Example
from launcher.training.data import Batcher, Split


def mean_losses(sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
    """`loss` is the total of the named losses, each a sum divided by its count."""
    means = {name: total / counts[name] if counts[name] else 0.0 for name, total in sums.items()}
    named = {f"{name}_loss": mean for name, mean in means.items() if name != "loss"}
    return {"loss": sum(means.values()), **named}


def evaluate(
    run: Callable[[Batch], Any], batcher: Batcher, split: Split, size: int, batch_size: int
) -> dict[str, float]:
    """Each example counts once, whatever the batch size."""
    sums: Counter[Any] = Counter()
    counts: Counter[Any] = Counter()

    def results() -> Iterator[tuple[Example, Any]]:
        for start in range(0, size, batch_size):
            indices = range(start, min(start + batch_size, size))
            examples, batch = batcher.for_evaluation(split, indices)
            outputs = run(batch)
            losses, decoded = jax.tree.map(lambda x: x.reshape(batch_size, *x.shape[2:]), outputs)
            for name, values in losses.items():
                sums[name] += values[: len(indices)].sum(dtype=np.float64)
                counts[name] += (batch.counts.get(name, 1) * batch.is_real).sum(dtype=np.float64)
            for row, example in enumerate(examples):
                yield example, jax.tree.map(lambda x, row=row: x[row], decoded)

    stream = results()
    scores = split.task.score(stream)
    for _ in stream:  # the losses need every batch, even if the task reads none
        pass
    return {name: float(value) for name, value in {**mean_losses(sums, counts), **scores}.items()}


@dataclass
class BestSoFar:
    """The state of early stopping, which checkpoints carry."""

    value: float | None = None
    steps_done: int | None = None
    evaluations_since: int = 0

    def update(self, settings: EvalSettings, scores: Mapping[str, float], done: int) -> bool:
        """Return whether these scores are the new best."""
        value = scores[metric_name(settings, scores)]
        gain = math.inf if self.value is None else self.value - value
        if settings.goal == "max" and self.value is not None:
            gain = -gain
        if math.isfinite(value) and gain > settings.min_delta:
            self.value, self.steps_done, self.evaluations_since = value, done, 0
            return True
        self.evaluations_since += 1
        return False

    def is_out_of_patience(self, settings: EvalSettings) -> bool:
        return settings.patience is not None and self.evaluations_since >= settings.patience


def metric_name(settings: EvalSettings, scores: Mapping[str, float]) -> str:
    """metrics.jsonl shows eval_loss, so both that and loss will do."""
    for name in (settings.metric, settings.metric.removeprefix("eval_")):
        if name in scores:
            return name
    raise InputError(
        f"eval.metric={settings.metric}: the task has no such metric; did you mean "
        f"{nearest(settings.metric, scores)}? It has: {', '.join(scores)}"
    )
