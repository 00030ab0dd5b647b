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
from launcher.trainer.debug.eager import run_eagerly
from launcher.trainer.debug.float_checks import find_operation
from launcher.trainer.debug.rules import FINITENESS, Rules, first_not_finite
from launcher.trainer.debug.selection import Selection, tensors_of
from launcher.trainer.debug.store import SavedStep
from launcher.trainer.debug.tensors import (
    Tensor,
    TensorRequest,
    TensorSummaries,
    TensorSummary,
    host_tensors,
)
from launcher.trainer.debug.writers import TensorWriter
from launcher.trainer.evaluation import Watch, mean_losses
from launcher.trainer.outputs import add_notes
from launcher.trainer.runners.protocol import Batch, StepResults
from launcher.trainer.runners.xla.state import weights_in
from launcher.trainer.workload import TrainingWorkload, Workload
from launcher.workers.attempt import Attempt

logger = logging.getLogger(__name__)

ON_THE_HOST = ("losses", "metrics")
# What is saved of every tensor at the step that diverged.
DIVERGENCE = Collection("divergence", (), ("abs_max", "l2_norm"), False, True, False, {})

Due = dict[Tensor, list[Collection]]


class Debugger:
    """Saves tensors and applies the rules. With `debug=off` it only counts the steps."""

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
        self._is_on = settings.saves or self._rules.has_checks or settings.float_checks
        self._check_steps = Steps(settings.every_steps, end=NO_END if self._rules.has_checks else 0)
        self._measured: dict[int, TensorSummaries] = {}
        self._tensor_writer: TensorWriter | None = None
        self.stop_reason: str | None = None
        if writer := attempt.writer:
            # Steps that are done again are judged again. A stall was no fault of its step.
            kept = [x for x in writer.status.findings if x["step"] < done or x["rule"] == "stalled"]
            writer.update(findings=kept)
            if settings.saves:
                tensor_writer = TensorWriter(config, writer, sum(self._counts.values()))
                self._tensor_writer = stack.enter_context(closing(tensor_writer))

    @property
    def is_stopping(self) -> bool:
        return self.stop_reason is not None

    def state(self) -> dict[str, Any]:
        return {"rules": self._rules.state(), "EVAL": self._evaluated}

    def next_after(self, done: int) -> int:
        """The next step whose tensors are measured, and which therefore has to begin a call."""
        if self._settings.eager:
            return done + 1
        return min(steps.next_after(done) for steps in self._probed_steps)

    def before_step(self, step: int, batch: Batch, rate: float, scale: float) -> None:
        if self._settings.eager:
            self._run_eagerly(step)
        if any(step in steps for steps in self._probed_steps):
            requests = self._requests(self._training, step, step in self._check_steps)
            self._measured[step] = _probe(self._workload, batch, requests, (rate, scale))

    def after_step(self, step: int, result: StepResults, rate: float) -> None:
        losses = mean_losses(result.loss_sums, result.loss_counts)
        numbers = losses | {"learning_rate": rate, "loss_scale": result.loss_scale}
        summaries, tensors = self._measured.pop(step, {}), self._training.tensors
        self._save(self._training, self._training.due(step), summaries, numbers)
        # A gradient that has overflowed says nothing of the run's health.
        if math.isfinite(losses["loss"] + (result.gradient_norm or 0)):
            self._act_on(self._rules.on_summaries(step, tensors, summaries))
            if step in self._check_steps:
                self._act_on(self._rules.on_check(step, tensors, summaries, rate))
            self._act_on(self._rules.on_loss(step, losses["loss"]))
        elif not math.isfinite(losses["loss"]):
            self._act_on(self._rules.on_skipped(step, tensors, summaries))

    def after_evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        self._evaluated = self._counts["EVAL"]
        self._act_on(self._rules.on_evaluation(step, scores))

    def explain(self, step: int, result: StepResults, rate: float, error: Diverged) -> NoReturn:
        """Measure every tensor of a step that diverged, and raise with the cause."""
        workload, selection = self._workload, self._training
        assert isinstance(workload, TrainingWorkload)
        if not self._is_on or not workload.plan.layout.machine.backend.uses_xla:
            raise error
        logger.info("step %d is not finite; looking for the cause", step)
        due = selection.due(step)
        due = {tensor: [*due.get(tensor, ()), DIVERGENCE] for tensor in selection.tensors}
        requests = {x: selection.request(own) | TensorRequest(FINITENESS) for x, own in due.items()}
        batch = workload.feeder.deliver(workload.build(workload.fed_at(step)))
        summaries = _probe(workload, batch, requests, (rate, result.loss_scale))
        numbers = {"learning_rate": rate, "loss_scale": result.loss_scale}
        numbers |= mean_losses(result.loss_sums, result.loss_counts)
        summaries = self._save(selection, due, summaries, numbers)

        cause = first_not_finite(selection.tensors, summaries)
        cause = cause or "no single tensor is at fault, so the gradients' norm has overflowed"
        if self._settings.float_checks:
            group = self._attempt.process_group
            cause += f"; {find_operation(workload, group, step, result, summaries)}"
        finding = Finding(rule="non_finite", action="stop", step=step, message=cause)
        self._record(finding)
        raise Diverged(describe(finding))

    def watching(self, workload: Workload, mode: Mode) -> Watch:
        """A callback for an evaluator, each of whose batches counts as a step of that mode."""

        def watch(blocks: Blocks, losses: Mapping[str, float]) -> None:
            step, summaries = self._counts[mode], {}
            requests = self._requests(selection, step, is_check=False)
            if any(tensor.primary not in ON_THE_HOST for tensor in requests):
                summaries = _probe(workload, workload.feeder.deliver(blocks), requests, None)
            self._save(selection, selection.due(step), summaries, losses)
            last = max(self._counts["TRAIN"] - 1, 0)
            for finding in self._rules.on_summaries(last, selection.tensors, summaries):
                self._act_on(
                    [finding | {"message": f"in {mode} step {step}, {finding['message']}"}]
                )

        selection = self._selection(workload, mode)
        return watch

    def _run_eagerly(self, step: int) -> None:
        workload, parameters = self._workload, self._workload.traced.parameters
        assert isinstance(workload, TrainingWorkload)
        weights = weights_in(workload.runner.export(), parameters)
        batch = workload.global_batch(step, self._attempt.process_group)
        run_eagerly(workload.data.task, parameters, workload.plan.program, weights, batch)

    @functools.cached_property
    def _training(self) -> Selection:
        return self._selection(self._workload, "TRAIN")

    @functools.cached_property
    def _probed_steps(self) -> list[Steps]:
        return [self._check_steps] + [
            collection.steps["TRAIN"]
            for collection, members in self._training.collections()
            if any(tensor.primary not in ON_THE_HOST for tensor in members)
        ]

    def _selection(self, workload: Workload, mode: Mode) -> Selection:
        tensors = tensors_of(workload.plan, workload.traced, mode) if self._is_on else []
        selection = Selection(self._settings, mode, tensors)
        if mode == ("PREDICT" if self._workload.plan.is_inference else "TRAIN"):
            add_notes(self._attempt.writer, selection.notes())
        return selection

    def _requests(
        self, selection: Selection, step: int, is_check: bool
    ) -> dict[Tensor, TensorRequest]:
        due = selection.due(step)
        return {
            tensor: selection.request(due.get(tensor, ()))
            | self._rules.request(tensor, is_check, tensor in due)
            for tensor in (selection.tensors if is_check else due)
        }

    def _save(
        self,
        selection: Selection,
        due: Due,
        summaries: TensorSummaries,
        numbers: Mapping[str, float],
    ) -> TensorSummaries:
        """Count and save the step. Returns the summaries, with the host's own numbers added."""
        mode = selection.mode
        saved = SavedStep(mode, self._counts[mode], sum(self._counts.values()))
        self._counts[mode] += 1
        for name, tensor in host_tensors(numbers).items() if due else ():
            if tensor in due:
                request = selection.request(due[tensor]) | TensorRequest(FINITENESS)
                summaries = summaries | {
                    tensor.name: TensorSummary.of(np.array(numbers[name], np.float32), request)
                }
        if self._tensor_writer and due:
            self._tensor_writer.add(saved, selection, due, summaries)
        return summaries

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
    workload: Workload, batch: Batch, requests: Mapping[Tensor, TensorRequest], numbers: Any
) -> TensorSummaries:
    asked = {
        x.name: request
        for x, request in requests.items()
        if request and x.primary not in ON_THE_HOST
    }
    return workload.runner.probe(batch, asked, numbers) if asked else {}
