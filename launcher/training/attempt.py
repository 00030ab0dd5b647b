"""One attempt at a run: from taking its folder to writing down how it ended."""

import logging
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from typing import Any

from launcher.errors import InputError, RunError
from launcher.experiment.run import RunFolder, RunWriter
from launcher.runners.protocol import Batch
from launcher.training import checkpoints
from launcher.training.checkpoints import Checkpoint
from launcher.training.display import ProgressDisplay, file_handler, logging_to
from launcher.training.evaluation import BestSoFar
from launcher.training.loop import Loop
from launcher.training.outlets import MetricsFile, StatusFile, TensorBoard
from launcher.training.prefetch import prefetched
from launcher.training.recorder import Line, Recorder
from launcher.training.saver import Saver
from launcher.training.timetable import Cadence, host_calls
from launcher.training.workload import Workload

logger = logging.getLogger(__name__)

# Gives the reason once the run has been asked to stop.
StopRequest = Callable[[], str | None]


def run_attempt(folder: RunFolder, workload: Workload, stop_request: StopRequest) -> None:
    """Raises a `RunError` only if another process took the run over. Else status.json tells."""
    config, started = workload.plan.config, time.monotonic()
    with folder.take(config.cluster.lease_seconds) as writer:
        try:
            writer.update(state="running", reason=None, attempts=writer.status.attempts + 1)
            with (
                writer.open_to_append(folder.log_file) as log,
                logging_to(file_handler(log), config.log.level),
            ):
                ending = _train_or_explain(Attempt(writer, workload, stop_request), writer)
            writer.update(**ending, seconds=writer.status.seconds + time.monotonic() - started)
        except OSError:
            if not writer.is_lost:
                raise
            raise RunError(
                "another process has taken the run over; nothing more was written"
            ) from None


def _train_or_explain(attempt: "Attempt", writer: RunWriter) -> dict[str, Any]:
    try:
        return attempt.train()
    except (RunError, InputError) as error:
        logger.error("%s", error, extra={"is_for_file": True})
        return {"state": "failed", "reason": str(error)}
    except Exception as error:
        if not writer.is_lost:
            logger.exception("the run failed")
        return {"state": "failed", "reason": f"{type(error).__name__}: {error}".partition("\n")[0]}


class Attempt:
    """Builds the loop's parts, from the newest checkpoint if there is one."""

    def __init__(self, writer: RunWriter, workload: Workload, stop_request: StopRequest) -> None:
        self._writer, self._workload, self._stop_request = writer, workload, stop_request
        self._config, self._length = workload.plan.config, workload.curves.length
        self._data = {"examples": workload.order.examples, "prepared": workload.cache.entries}

    def train(self) -> dict[str, Any]:
        """Return the changes to the status."""
        done, saved = self._start()
        best = BestSoFar(**saved.get("best", {}))
        with ExitStack() as stack:
            loop = self._make_loop(stack, done, saved, best)
            if not best.is_out_of_patience(self._config.eval):
                done = loop.run(done, stack.enter_context(closing(self._batches(done))))

        metrics = loop.recorder.latest
        if best.value is not None:
            metrics[f"best_eval_{self._config.eval.metric.removeprefix('eval_')}"] = best.value
        ending = {"state": "finished", "steps_done": done, "metrics": metrics}
        if best.is_out_of_patience(self._config.eval) and done < self._length.steps:
            reason = f"stopped early: the best evaluation was after {best.steps_done} steps"
            return ending | {"reason": reason}
        if done < self._length.steps:
            return ending | {"state": "cancelled", "reason": self._stop_request()}
        return ending

    def _start(self) -> tuple[int, dict[str, Any]]:
        workload, writer = self._workload, self._writer
        checkpoint = checkpoints.read_newest(writer)
        if checkpoint is None:
            workload.runner.initialize()
            done, saved = 0, {}
        else:
            self._check(checkpoint)
            workload.runner.restore(checkpoint.arrays)
            done, saved = checkpoint.steps_done, checkpoint.host_state
            logger.info("resuming from the checkpoint after %d steps", done)
        for name, content in workload.cache.kept.items():
            writer.write(writer.folder.path / name, content)
        latest = saved.get("recorder", {}).get("latest", {})
        writer.update(steps=self._length.steps, steps_done=done, metrics=latest)
        logger.info(
            "%s parameters; %s training and %s held-out examples; %s steps, %s per epoch",
            *(
                f"{number:,}"
                for number in (
                    workload.runner.parameter_count,
                    len(workload.training),
                    len(workload.held_out or ()),
                    self._length.steps,
                    self._length.steps_per_epoch,
                )
            ),
        )
        return done, saved

    def _check(self, checkpoint: Checkpoint) -> None:
        if checkpoint.host_state["data"] != self._data:
            raise RunError(
                "the data has changed since the checkpoint; put it back, or start a new run"
            )

    def _make_loop(
        self, stack: ExitStack, done: int, saved: dict[str, Any], best: BestSoFar
    ) -> Loop:
        config, workload, writer = self._config, self._workload, self._writer
        global_batch = workload.order.global_batch
        metrics_file = stack.enter_context(closing(MetricsFile(writer, done)))
        display = ProgressDisplay(done, self._length.steps, global_batch)
        outlets: list[Callable[[Line], None]] = [metrics_file, StatusFile(writer), display]
        stack.callback(display.close)
        if config.log.tensorboard:
            outlets.append(stack.enter_context(closing(TensorBoard(writer, done))))
        recorder = Recorder(
            config.log, workload.curves, global_batch, outlets, saved.get("recorder", {})
        )
        cadence = Cadence.of(config.checkpoint, self._length)
        saver = Saver(config.checkpoint, cadence, writer)
        stack.callback(saver.wait)

        def save(done: int) -> None:
            metrics_file.sync()
            saver.wait()  # so that only one copy of the state is ever on the host
            host_state = {"data": self._data, "recorder": recorder.state(), "best": {**vars(best)}}
            saver.save(Checkpoint(done, workload.runner.export(), host_state), best.steps_done)

        return Loop(
            runner=workload.runner,
            curves=workload.curves,
            recorder=recorder,
            evaluate=workload.evaluate if workload.held_out else None,
            evaluation_cadence=Cadence.of(config.eval, self._length),
            evaluation_settings=config.eval,
            best=best,
            saver=saver,
            save=save,
            is_asked_to_stop=lambda: writer.is_lost or self._stop_request() is not None,
        )

    def _batches(self, done: int) -> Generator[tuple[range, Batch], None, None]:
        workload, config = self._workload, self._config
        iterations = workload.plan.program.batch.device_iterations
        cadences = (Cadence.of(each, self._length) for each in (config.eval, config.checkpoint))
        calls = host_calls(done, iterations, *cadences)

        def make(steps: range) -> Batch:
            batch = workload.batcher.for_training(workload.training, workload.order, steps)
            return workload.runner.place(batch)

        if config.task.data == "synthetic":
            resident = make(range(1))
            return ((steps, resident) for steps in calls)
        return prefetched(make, calls, threads=1, ahead=2)
