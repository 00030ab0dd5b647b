"""Scoring the held-out data, and deciding when to stop early."""

import dataclasses
import functools
import math
import reprlib
import tempfile
import warnings
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.config.goals import evaluation_goal
from launcher.config.sections import EvalSettings
from launcher.errors import InputError, nearest
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import BaseTask, EvaluationContext, Example, Results, overrides
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.data.batcher import Batcher, Blocks
from launcher.trainer.data.splits import Split
from launcher.trainer.plan.layout import Layout
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import STATE, WHOLE, Weights
from launcher.trainer.runners.protocol import METRIC, Runner, count_of, without_metrics
from launcher.trainer.runners.xla.state import weights_in
from launcher.workers.process_group import ProcessGroup


def mean_losses(sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
    """Each sum divided by its count. `loss` is the total of the losses, and the metrics follow."""
    means = {name: total / counts[name] if counts[name] else 0.0 for name, total in sums.items()}
    losses = without_metrics(means)
    named = {f"{name}_loss": mean for name, mean in losses.items() if name != "loss"}
    metrics = {name.removeprefix(METRIC): x for name, x in means.items() if name not in losses}
    return {"loss": sum(losses.values()), **named, **metrics}


class LossTotals:
    """Each loss's sum and count over the examples so far."""

    def __init__(self, task: BaseTask) -> None:
        self._task = task
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, float] = defaultdict(float)

    def add(self, example: Example, losses: Mapping[str, Any]) -> None:
        counts = self._task.counts(example)
        for name, loss in losses.items():
            self._sums[name] += float(loss)
            self._counts[name] += float(count_of(counts, name))

    def means(self) -> dict[str, float]:
        """The mean losses. There are none without labels."""
        has_labels = any(without_metrics(self._counts).values())
        return mean_losses(self._sums, self._counts) if has_labels else {}


# A callback that gets each batch and, on the first process, its mean losses.
Watch = Callable[[Blocks, Mapping[str, float]], None]


@dataclass(frozen=True)
class Evaluator:
    """Scores the first `size` examples, which may be none, and then the weights themselves.

    Each example counts once, whatever the layout.
    """

    split: Split
    size: int
    batcher: Batcher
    layout: Layout
    process_group: ProcessGroup
    build_ahead: Callable[..., Iterator[Any]]
    run: Callable[[Blocks], Any]
    # The scores from the task's `evaluate`, given the step and a folder.
    of_weights: Callable[[int, Path], Mapping[str, Any]]
    watch: Watch = lambda blocks, losses: None

    def __call__(
        self,
        folder: Path,
        step: int,
        note_progress: Callable[[], None] = lambda: None,
        is_dry_run: bool = False,
    ) -> dict[str, float]:
        """The scores, of which there may be none without labels. The task may write to `folder`."""
        totals = LossTotals(self.split.task)

        def results() -> Iterator[tuple[Example, Any]]:
            for example, losses, decoded in self.rows(step):
                note_progress()
                totals.add(example, losses)
                yield example, decoded

        stream = Results(results(), folder, is_rehearsal=is_dry_run)
        scores = self.split.task.score(stream) if self.process_group.is_leader and self.size else {}
        for _ in stream:  # the losses need every row, even if the task reads none
            pass
        scores = totals.means() | _as_numbers("score", scores)
        scores |= _as_numbers("evaluate", self.of_weights(step, folder))
        return self.process_group.broadcast(scores)

    def rows(self, step: int) -> Iterator[tuple[Example, dict[str, Any], Any]]:
        """On the leader, each example rejoined with its outputs, in the order of the data."""
        layout, size = self.layout, self.layout.batch.global_size
        columns = np.argsort(layout.evaluation_infeed.places_by_replica(layout.machine.assignment))
        batches = (range(n, min(n + size, self.size)) for n in range(0, self.size, size))
        build = functools.partial(self.batcher.for_evaluation, self.split, step=step)
        for indices, (own_examples, blocks) in self.build_ahead(build, batches):
            leaves, form = jax.tree.flatten(self.run(blocks))
            examples, totals = (
                ChainMap(*self.process_group.gather(own_examples)),
                LossTotals(self.split.task),
            )
            for place, index in enumerate(indices if self.process_group.is_leader else ()):
                micro_step, row = divmod(place, layout.batch.rows_per_micro_step)
                own = [leaf[micro_step, columns[row]] for leaf in leaves]
                losses, decoded = jax.tree.unflatten(form, own)
                totals.add(examples[index], losses)
                yield examples[index], losses, decoded
            self.watch(blocks, totals.means())


def _as_numbers(method: str, scores: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, score in scores.items():
        try:
            numbers[name] = float(score)
        except (TypeError, ValueError):
            raise InputError(
                f"the task's {method}() gave {name}={reprlib.repr(score)}; each score must be one "
                "number"
            ) from None
    return numbers


def evaluate_weights(model: Model, runner: Runner, step: int, folder: Path) -> Mapping[str, Any]:
    """Call the task's `evaluate`, as a rule on the first process only. All must call this."""
    if not overrides(model.task, "evaluate"):
        return {}
    if model.task.evaluates_on_every_host and (weights := runner.result_in_place()):
        return _call_evaluate(model, weights, step, folder)
    if not (arrays := runner.export_result()):
        return {}
    # A model that is streamed to its device may not fit there.
    is_streamed = model.program.layout.mode == "phased"
    with jax.default_device(jax.local_devices(backend="cpu")[0] if is_streamed else None):
        weights = jax.tree.map(jnp.asarray, weights_in(arrays, model.parameters))
        return _call_evaluate(model, weights, step, folder)


def _call_evaluate(model: Model, weights: Weights, step: int, folder: Path) -> Mapping[str, Any]:
    keys = Dropout(jnp.zeros(2, jnp.uint32), enabled=False)
    params, state = task_pytrees(model, weights, keys)
    return model.task.evaluate(params, state, EvaluationContext(step, folder, keys.key)) or {}


def task_pytrees(model: Model, weights: Weights, keys: Dropout) -> tuple[Any, Any]:
    """The parameters and the state, in the form that the task's `init` and `init_state` give."""
    trees = {
        x: model.rebuild(x, model.cast(x, weights.get(x, {})), keys)
        for x in model.parameters.shapes
    }
    state = trees.pop(STATE, None)
    return trees if model.parts else trees[WHOLE], state


def dry_run_evaluation(config: TrainerConfig, evaluator: Evaluator, output_shapes: Any) -> None:
    """Score blank predictions for one batch, to find a mistake in `score` before training."""
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), output_shapes)
    # Scoring needs all rows, so this process plays every host.
    batcher = evaluator.batcher.for_hosts(range(evaluator.layout.machine.hosts))
    size = min(evaluator.size, evaluator.layout.batch.global_size)
    batcher.for_evaluation(evaluator.split, range(size))
    alone = dataclasses.replace(
        evaluator,
        size=size,
        batcher=batcher,
        process_group=ProcessGroup(),
        run=lambda blocks: blank,
        of_weights=lambda step, folder: {},
    )
    try:
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            scores = alone(Path(folder), 0, is_dry_run=True)
    except (AttributeError, ImportError, InputError, KeyError, NameError, TypeError):
        raise
    except Exception:
        return  # a sound metric may well be undefined for a few blank predictions
    if overrides(evaluator.split.task, "evaluate"):
        return  # which may give the metric
    if scores:
        metric_name(config.eval, scores)
    elif config.eval.patience or config.checkpoint.keep_best:
        raise InputError(
            "eval.patience and checkpoint.keep_best: need scores, and the held-out data starts "
            "without labels; name labelled files"
        )


@dataclass
class BestSoFar:
    """The state of early stopping, which checkpoints carry."""

    value: float | None = None
    steps_done: int | None = None
    evaluations_since: int = 0

    def update(self, settings: EvalSettings, scores: Mapping[str, float], done: int) -> bool:
        """Take in an evaluation's scores, and return whether they are the new best."""
        if not scores or (settings.metric == "loss" and "loss" not in scores):
            return False  # there are no labels, or only the weights were evaluated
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
    """The score that `eval.metric` names, with or without the prefix that metrics.jsonl shows."""
    for name in (settings.metric, settings.metric.removeprefix("eval_")):
        if name in scores:
            return name
    raise InputError(
        f"eval.metric={settings.metric}: the task has no such metric; did you mean "
        f"{nearest(settings.metric, scores)}? It has: {', '.join(scores)}"
    )
