"""Builds the loop's parts, from the newest checkpoint if there is one, and runs it."""

import dataclasses
import logging
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from launcher.errors import RunError
from launcher.experiment.metrics import Line
from launcher.experiment.run_result import scores_after
from launcher.trackers.files import MetricsFile, MetricsSink, StatusFile
from launcher.trackers.progress_bar import ProgressBar
from launcher.trainer.checkpoints import repeatability
from launcher.trainer.checkpoints.pretrained_weights import named_weights
from launcher.trainer.checkpoints.restoring import restore_if_sound, restore_newest
from launcher.trainer.checkpoints.saver import Saver
from launcher.trainer.checkpoints.store import Checkpoint
from launcher.trainer.debug.debugger import Debugger
from launcher.trainer.debug.profiler import Profiler, write_memory_report
from launcher.trainer.evaluation import BestSoFar
from launcher.trainer.inference import validate
from launcher.trainer.loop import Loop
from launcher.trainer.onnx.model_file import export_model, remove_outdated
from launcher.trainer.outputs import add_notes, evaluate_into, record_start
from launcher.trainer.plan.auto_layout import describe_choice
from launcher.trainer.plan.schedules import Cadence, host_calls
from launcher.trainer.recorder import Recorder, first_step_to_log
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.workload import TrainingWorkload
from launcher.workers.attempt import Attempt, Ending

logger = logging.getLogger(__name__)


class Training:
    """One attempt at a training run."""

    def __init__(self, workload: TrainingWorkload, attempt: Attempt) -> None:
        self._workload, self._attempt = workload, attempt
        self._process_group, self._writer = attempt.process_group, attempt.writer
        self._config, self._length = workload.plan.config, workload.schedules.length
        self._keeps_best = self._config.checkpoint.keeps_best(self._config.eval)
        self._has_saved_frozen = False

    def run(self) -> Ending:
        done, saved = self._restore()
        self._announce(done, saved)
        best, settings = BestSoFar(**saved.get("best", {})), self._config.eval
        saved["repeatability"] = self._compare_conditions(done, saved, best)
        with ExitStack() as stack:
            writer, first = self._writer, first_step_to_log(done, saved.get("recorder", {}))
            self._attempt.trackers.start(first)
            loop = self._make_loop(stack, done, saved, best)
            write_memory_report(self._workload, writer)
            end = self._end_of_attempt(done)
            if not best.is_out_of_patience(settings):
                done = loop.run(done, stack.enter_context(closing(self._batches(done, end, loop))))
            if is_paused := done == end < self._length.steps:
                loop.save(done)
            loop.profiler.close()
            loop.saver.wait()
            has_run_dry = self._workload.is_out_of_data(done) and done < self._length.steps
            is_over = has_run_dry or done >= self._length.steps or best.is_out_of_patience(settings)
            if has_run_dry and not done:
                raise RunError(
                    "the stream ends before it fills one global batch; give more data, or lower "
                    "batch.global_size or task.data_shards"
                )
            has_result = not is_over or self._go_back_to_best(done, best)
            if is_over:
                loop.profiler.note_if_never_reached()
                export_model(self._workload, self._attempt)
            result_step = best.steps_done if self._keeps_best and has_result else None
            validated = (
                self._validate(done, result_step or done, loop.debugger) if is_over else None
            )

        metrics = loop.recorder.latest | (validated or {})
        if best.value is not None:
            metrics[f"best_eval_{settings.metric.removeprefix('eval_')}"] = best.value
        if self._keeps_best and has_result and best.steps_done and self._writer:
            metrics |= scores_after(self._writer.folder, best.steps_done)
        ending = {"state": "finished", "steps_done": done, "metrics": metrics}
        if loop.debugger.is_stopping and not is_over:
            return ending | {"state": "failed", "reason": loop.debugger.stop_reason}
        if validated is None:
            reason = {"reason": "stopped for --resume-at"} if is_paused else {}
            return ending | {"state": "cancelled"} | reason
        if has_run_dry:
            ending["reason"] = f"the stream ended after {done:,} of {self._length.steps:,} steps"
        elif done < self._length.steps:
            ending["reason"] = (
                f"stopped early: the best evaluation was after {best.steps_done} steps"
            )
        return ending

    def _end_of_attempt(self, done: int) -> int:
        """The run's length, or the earlier step at which --resume-at stops it."""
        stop = self._attempt.request.folder.provenance().stop_after_steps
        return stop if stop and done < stop < self._length.steps else self._length.steps

    def _compare_conditions(
        self, done: int, saved: dict[str, Any], best: BestSoFar
    ) -> dict[str, Any]:
        """The record of what decides the last bits, with a note if a resume has changed it."""
        record = saved.get("repeatability", {})
        if done < self._length.steps and not best.is_out_of_patience(self._config.eval):
            now = repeatability.conditions(self._workload.plan.layout)
            record = repeatability.after_resume(record, now, done)
        add_notes(self._writer, record.get("notes", ()))
        return record

    def _go_back_to_best(self, done: int, best: BestSoFar) -> bool:
        """Give the runner the weights that are the run's result. False if they are lost."""
        if not self._keeps_best or best.steps_done in (None, done):
            return True
        assert best.steps_done is not None
        writer, evaluator = self._writer, self._workload.evaluator
        if not restore_if_sound(self._workload.runner, self._attempt, best.steps_done):
            return False
        logger.info("the result is the best checkpoint, after %d steps", best.steps_done)
        # The files that the task wrote in the last evaluation are of other weights.
        has_files = self._process_group.broadcast(
            bool(writer and (writer.folder.path / "eval").exists())
        )
        if evaluator and has_files:
            evaluate_into("eval", evaluator, self._attempt, best.steps_done)
        return True

    def _validate(self, done: int, step_of_weights: int, debugger: Debugger) -> Line | None:
        """The metrics of the validation after training, or None if it was stopped."""
        if self._workload.validation is None:
            return {}
        metrics = validate(
            self._workload, self._workload.validation, self._attempt, debugger, step_of_weights
        )
        if metrics:
            self._attempt.trackers({"step": done - 1, **metrics})
        return metrics

    def _restore(self) -> tuple[int, dict[str, Any]]:
        if (checkpoint := restore_newest(self._workload.runner, self._attempt)) is None:
            self._workload.initialize()
            return self._workload.first_step, {}
        self._has_saved_frozen = checkpoint.shares_frozen
        if stream := self._workload.stream:
            stream.restore(checkpoint.host_state.get("stream"))
        logger.info("resuming from the checkpoint after %d steps", checkpoint.steps_done)
        return checkpoint.steps_done, checkpoint.host_state

    def _announce(self, done: int, saved: dict[str, Any]) -> None:
        workload, length = self._workload, self._length
        held_out = workload.evaluator.size if workload.evaluator else 0
        training, epoch = "a stream of", ""
        if not workload.stream:
            training, epoch = (
                f"{workload.order.examples:,}",
                f", {length.steps_per_epoch:,} per epoch",
            )
        logger.info(
            f"{workload.traced.parameters.count:,} parameters; {training} training and "
            f"{held_out:,} held-out examples; {length.steps:,} steps{epoch}"
        )
        if (auto := workload.plan.config.auto_layout).micro:
            logger.info("layout: %s", describe_choice(auto))
        record_start(workload, self._writer)
        if writer := self._writer:
            if done < length.steps:
                remove_outdated(writer)
            latest = saved.get("recorder", {}).get("latest", {})
            writer.update(steps=length.steps, steps_done=done, metrics=latest)

    def _make_loop(
        self,
        stack: ExitStack,
        done: int,
        saved: dict[str, Any],
        best: BestSoFar,
    ) -> Loop:
        config, workload, writer = self._config, self._workload, self._writer
        global_batch, evaluator = workload.order.global_batch, workload.evaluator
        has_bar = writer is not None and not config.debug.eager
        display = ProgressBar(done, self._length.steps, global_batch, has_bar)
        trackers = self._attempt.trackers
        sinks: list[MetricsSink] = [stack.enter_context(closing(display)), trackers]
        if writer:
            first = first_step_to_log(done, saved.get("recorder", {}))
            metrics_file = stack.enter_context(closing(MetricsFile(writer, first)))
            sinks += [metrics_file, status_file := StatusFile(writer)]
            stack.callback(status_file.flush)
        debugger = Debugger(stack, workload, self._attempt, done, saved.get("debug", {}))
        if evaluator:
            evaluator = dataclasses.replace(evaluator, watch=debugger.watching(workload, "EVAL"))
        recorder = Recorder(
            config.log,
            workload.schedules,
            global_batch,
            workload.efficiency,
            sinks,
            debugger,
            saved.get("recorder", {}),
        )
        cadence = Cadence.of(config.checkpoint, self._length)
        saver = Saver(config.checkpoint, cadence, self._process_group, keeps_best=self._keeps_best)
        saver.has_saved_frozen = self._has_saved_frozen
        stack.callback(saver.close)

        def save(done: int) -> None:
            host_state = {
                "recorder": recorder.state(),
                "best": {**vars(best)},
                "debug": debugger.state(),
                "repeatability": saved["repeatability"],
            }
            if workload.stream:
                host_state["stream"] = workload.stream.positions(done)
            if writer:
                metrics_file.sync()
            saver.save(writer, workload.runner, Checkpoint(done, {}, host_state), best.steps_done)
            if config.log.histograms:
                trackers.add_weights(partial(named_weights, workload.runner.export()), done - 1)

        return Loop(
            runner=workload.runner,
            schedules=workload.schedules,
            recorder=recorder,
            debugger=debugger,
            profiler=stack.enter_context(closing(Profiler(config.profile, writer))),
            evaluate=partial(evaluate_into, "eval", evaluator, self._attempt)
            if evaluator
            else None,
            evaluation_cadence=Cadence.of(config.eval, self._length),
            evaluation_settings=config.eval,
            best=best,
            saver=saver,
            save=save,
            is_asked_to_stop=self._attempt.check_in,
            is_out_of_data=workload.is_out_of_data,
        )

    def _batches(
        self, done: int, end: int, loop: Loop
    ) -> Generator[tuple[range, Batch], None, None]:
        workload = self._workload
        size = workload.plan.layout.batch.device_iterations
        breaks = loop.evaluation_cadence, loop.saver.cadence, loop.debugger, loop.profiler
        return workload.batches(host_calls(done, end, size, *breaks))
