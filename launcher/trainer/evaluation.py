"""Scoring the held-out data, and deciding when to stop early."""

import functools
import math
import reprlib
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from launcher.config.goals import evaluation_goal
from launcher.config.sections import EvalSettings
from launcher.errors import InputError, nearest
from launcher.tasks.protocol import Example, Results, Task
from launcher.trainer.data.batcher import Batcher, Blocks
from launcher.trainer.data.splits import Split
from launcher.trainer.plan.layout import Layout
from launcher.workers.process_group import ProcessGroup


def mean_losses(sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
    """`loss` is the total of the named losses, each a sum divided by its count."""
    means = {name: total / counts[name] if counts[name] else 0.0 for name, total in sums.items()}
    named = {f"{name}_loss": mean for name, mean in means.items() if name != "loss"}
    return {"loss": sum(means.values()), **named}


class Tally:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, float] = defaultdict(float)

    def add(self, example: Example, losses: Mapping[str, Any]) -> None:
        counts = self._task.counts(example)
        for name, loss in losses.items():
            self._sums[name] += float(loss)
            self._counts[name] += float(counts.get(name, 1))

    def means(self) -> dict[str, float]:
        """There are none without labels."""
        return mean_losses(self._sums, self._counts) if any(self._counts.values()) else {}


# Is shown each batch and, on the first process, its mean losses.
Watch = Callable[[Blocks, Mapping[str, float]], None]


@dataclass(frozen=True)
class Evaluator:
    """Scores the first `size` examples. Each counts once, whatever the layout."""

    split: Split
    size: int
    batcher: Batcher
    layout: Layout
    process_group: ProcessGroup
    build_ahead: Callable[..., Iterator[Any]]
    run: Callable[[Blocks], Any]
    watch: Watch = lambda blocks, losses: None

    def __call__(
        self,
        folder: Path,
        note_progress: Callable[[], None] = lambda: None,
        is_rehearsal: bool = False,
    ) -> dict[str, float]:
        """The task may write files into `folder`. Without labels, there may be no scores."""
        tally = Tally(self.split.task)

        def results() -> Iterator[tuple[Example, Any]]:
            for example, losses, decoded in self.rows():
                note_progress()
                tally.add(example, losses)
                yield example, decoded

        stream = Results(results(), folder, is_rehearsal)
        scores = self.split.task.score(stream) if self.process_group.is_leader else {}
        for _ in stream:  # the losses need every row, even if the task reads none
            pass
        merged = {**tally.means(), **scores}
        return self.process_group.broadcast(
            {name: _as_number(name, x) for name, x in merged.items()}
        )

    def rows(self) -> Iterator[tuple[Example, dict[str, Any], Any]]:
        """On the leader, each example rejoined with its outputs, in the order of the data."""
        layout, size = self.layout, self.layout.batch.global_size
        columns = np.argsort(layout.evaluation_infeed.places_by_replica(layout.machine.assignment))
        batches = (range(n, min(n + size, self.size)) for n in range(0, self.size, size))
        build = functools.partial(self.batcher.for_evaluation, self.split)
        for indices, (own_examples, blocks) in self.build_ahead(build, batches):
            leaves, form = jax.tree.flatten(self.run(blocks))
            examples, tally = (
                ChainMap(*self.process_group.gather(own_examples)),
                Tally(self.split.task),
            )
            for place, index in enumerate(indices if self.process_group.is_leader else ()):
                one_pass, row = divmod(place, layout.batch.rows_per_pass)
                own = [leaf[one_pass, columns[row]] for leaf in leaves]
                losses, decoded = jax.tree.unflatten(form, own)
                tally.add(examples[index], losses)
                yield examples[index], losses, decoded
            self.watch(blocks, tally.means())


def _as_number(name: str, score: Any) -> float:
    try:
        return float(score)
    except (TypeError, ValueError):
        raise InputError(
            f"the task's score() gave {name}={reprlib.repr(score)}; each score must be one number"
        ) from None


@dataclass
class BestSoFar:
    """The state of early stopping, which checkpoints carry."""

    value: float | None = None
    steps_done: int | None = None
    evaluations_since: int = 0

    def update(self, settings: EvalSettings, scores: Mapping[str, float], done: int) -> bool:
        """Return whether these scores are the new best."""
        if not scores:
            return False
        value = scores[metric_name(settings, scores)]
        gain = math.inf if self.value is None else self.value - value
        if evaluation_goal(settings.metric, settings.goal) == "max" and self.value is not None:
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
