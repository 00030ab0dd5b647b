"""The debugger's place in a run: it measures before a step, and saves and judges after it."""

import functools
import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any, NoReturn

import numpy as np

from launcher.errors import Diverged
from launcher.experiment.run import Finding, describe
from launcher.trainer.data.batcher import Blocks
from launcher.trainer.debug.collections import NO_END, Collection, Mode, Steps
from launcher.trainer.debug.post_mortem import find_operation
from launcher.trainer.debug.rules import FINITENESS, Rules, first_not_finite
from launcher.trainer.debug.selection import Selection
from launcher.trainer.debug.store import SavedStep
from launcher.trainer.debug.tensors import (
    Readings,
    Tensor,
    TensorRequest,
    TensorSummary,
    host_tensors,
)
from launcher.trainer.debug.writers import TensorOutlets
from launcher.trainer.evaluation import Watch, mean_losses
from launcher.trainer.notes import add_notes
from launcher.trainer.runners.protocol import Batch, StepResults
from launcher.trainer.workload import TrainingWorkload, Workload
from launcher.workers.attempt import Attempt

logger = logging.getLogger(__name__)

ON_THE_HOST = ("losses", "metrics")
# What is saved of every tensor at the step that diverged.
DIVERGENCE = Collection("divergence", (), ("abs_max", "l2_norm"), False, True, False, {})

Due = dict[Tensor, list[Collection]]


class Debugger:
    """With `debug=off` nothing is ever due, and it only counts the steps."""

    def __init__(
        self,
        stack: ExitStack,
        workload: Workload,
        attempt: Attempt,
        done: int,
        saved: Mapping[str, Any],
    ) -> None:
        self._workload, self._attempt, config = workload, attempt, workload.plan.config
        self._settings = settings = config.debug
        self._rules = Rules(settings, saved.get("rules", {}))
        self._counts: dict[Mode, int] = {"TRAIN": done, "EVAL": saved.get("EVAL", 0), "PREDICT": 0}
        self._evaluated = self._counts["EVAL"]  # a failed evaluation's steps will be done again
        self._is_on = settings.saves or self._rules.has_looks or settings.float_checks
        self._looks = Steps(settings.every_steps, end=NO_END if self._rules.has_looks else 0)
        self._measured: dict[int, Readings] = {}
        self._sinks: TensorOutlets | None = None
        self.stop_reason: str | None = None
        if writer := attempt.writer:
            # Steps that are done again are judged again. A stall was no fault of its step.
            kept = [x for x in writer.status.findings if x["step"] < done or x["rule"] == "stalled"]
            writer.update(findings=kept)
            if settings.saves:
                sinks = TensorOutlets(config, writer, sum(self._counts.values()))
                self._sinks = stack.enter_context(closing(sinks))

    @property
    def is_stopping(self) -> bool:
        return self.stop_reason is not None

    def state(self) -> dict[str, Any]:
        return {"rules": self._rules.state(), "EVAL": self._evaluated}

    def next_after(self, done: int) -> int:
        """The next step that has to begin a call, as its state is to be looked at."""
        return min(steps.next_after(done) for steps in self._probed_steps)

    def before_step(self, step: int, batch: Batch, rate: float, scale: float) -> None:
        if any(step in steps for steps in self._probed_steps):
            wishes = self._wishes(self._training, step, step in self._looks)
            self._measured[step] = _probe(self._workload, batch, wishes, (rate, scale))

    def after_step(self, step: int, result: StepResults, rate: float) -> None:
        losses = mean_losses(result.loss_sums, result.loss_counts)
        numbers = losses | {"learning_rate": rate, "loss_scale": result.loss_scale}
        readings, tensors = self._measured.pop(step, {}), self._training.tensors
        self._save(self._training, self._training.due(step), readings, numbers)
        # A gradient that has overflowed says nothing of the run's health.
        if math.isfinite(losses["loss"] + (result.gradient_norm or 0)):
            self._act_on(self._rules.on_readings(step, tensors, readings))
            if step in self._looks:
                self._act_on(self._rules.on_look(step, tensors, readings, rate))
            self._act_on(self._rules.on_loss(step, losses["loss"]))
        elif not math.isfinite(losses["loss"]):
            self._act_on(self._rules.on_skipped(step, tensors, readings))

    def after_evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        self._evaluated = self._counts["EVAL"]
        self._act_on(self._rules.on_evaluation(step, scores))

    def explain(self, step: int, result: StepResults, rate: float, error: Diverged) -> NoReturn:
        """Look at everything in a step that has diverged. The runner has kept its state."""
        workload, selection = self._workload, self._training
        assert isinstance(workload, TrainingWorkload)
        if not self._is_on or not workload.plan.layout.machine.backend.uses_xla:
            raise error
        logger.info("step %d is not finite; looking for the cause", step)
        due = selection.due(step)
        due = {tensor: [*due.get(tensor, ()), DIVERGENCE] for tensor in selection.tensors}
        wishes = {x: selection.wish(own) | TensorRequest(FINITENESS) for x, own in due.items()}
        batch = workload.feeder.deliver(workload.build(workload.fed_at(step)))
        readings = _probe(workload, batch, wishes, (rate, result.loss_scale))
        numbers = {"learning_rate": rate, "loss_scale": result.loss_scale}
        numbers |= mean_losses(result.loss_sums, result.loss_counts)
        readings = self._save(selection, due, readings, numbers)

        cause = first_not_finite(selection.tensors, readings)
        cause = cause or "no single tensor is at fault, so the gradients' norm has overflowed"
        if self._settings.float_checks:
            cause += (
                f"; {find_operation(workload, self._attempt.process_group, step, result, readings)}"
            )
        finding = Finding(rule="non_finite", action="stop", step=step, message=cause)
        self._record(finding)
        raise Diverged(describe(finding))

    def watching(self, workload: Workload, mode: Mode) -> Watch:
        """For an evaluator, each of whose batches is a step."""

        def watch(blocks: Blocks, losses: Mapping[str, float]) -> None:
            step, readings = self._counts[mode], {}
            wishes = self._wishes(selection, step, is_look=False)
            if any(tensor.home not in ON_THE_HOST for tensor in wishes):
                readings = _probe(workload, workload.feeder.deliver(blocks), wishes, None)
            self._save(selection, selection.due(step), readings, losses)
            last = max(self._counts["TRAIN"] - 1, 0)
            for finding in self._rules.on_readings(last, selection.tensors, readings):
                self._act_on(
                    [finding | {"message": f"in {mode} step {step}, {finding['message']}"}]
                )

        selection = self._selection(workload, mode)
        return watch

    @functools.cached_property
    def _training(self) -> Selection:
        return self._selection(self._workload, "TRAIN")

    @functools.cached_property
    def _probed_steps(self) -> list[Steps]:
        return [self._looks] + [
            collection.steps["TRAIN"]
            for collection, members in self._training.collections()
            if any(tensor.home not in ON_THE_HOST for tensor in members)
        ]

    def _selection(self, workload: Workload, mode: Mode) -> Selection:
        selection = Selection(self._settings, mode, workload.tensors(mode) if self._is_on else [])
        if mode == ("PREDICT" if self._workload.plan.is_inference else "TRAIN"):
            add_notes(self._attempt.writer, selection.notes())
        return selection

    def _wishes(
        self, selection: Selection, step: int, is_look: bool
    ) -> dict[Tensor, TensorRequest]:
        due = selection.due(step)
        return {
            tensor: selection.wish(due.get(tensor, ()))
            | self._rules.wish(tensor, is_look, tensor in due)
            for tensor in (selection.tensors if is_look else due)
        }

    def _save(
        self, selection: Selection, due: Due, readings: Readings, numbers: Mapping[str, float]
    ) -> Readings:
        """Count the step. Returns the readings, with those of the host's own numbers."""
        mode = selection.mode
        saved = SavedStep(mode, self._counts[mode], sum(self._counts.values()))
        self._counts[mode] += 1
        for name, tensor in host_tensors(numbers).items() if due else ():
            if tensor in due:
                wish = selection.wish(due[tensor]) | TensorRequest(FINITENESS)
                readings = readings | {
                    tensor.name: TensorSummary.of(np.array(numbers[name], np.float32), wish)
                }
        if self._sinks and due:
            self._sinks.add(saved, selection, due, readings)
        return readings

    def _act_on(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._record(finding)
            if finding["action"] == "warn":
                logger.warning("%s", describe(finding))
            elif finding["rule"] == "non_finite":
                raise Diverged(describe(finding))  # no checkpoint must be made of this
            else:
                self.stop_reason = self.stop_reason or describe(finding)

    def _record(self, finding: Finding) -> None:
        if self._attempt.writer:
            self._attempt.writer.add_finding(finding)


def _probe(
    workload: Workload, batch: Batch, wishes: Mapping[Tensor, TensorRequest], numbers: Any
) -> Readings:
    asked = {x.name: wish for x, wish in wishes.items() if wish and x.home not in ON_THE_HOST}
    return workload.runner.probe(batch, asked, numbers) if asked else {}
