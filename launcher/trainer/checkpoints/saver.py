"""When to save and what to keep. Writing happens behind the training, one save at a time."""

import logging
import math
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from launcher.errors import RunError
from launcher.experiment.run import RunWriter
from launcher.trainer.checkpoints import store as checkpoints
from launcher.trainer.checkpoints.store import Checkpoint
from launcher.trainer.config.sections import CheckpointSettings
from launcher.trainer.plan.schedules import Cadence
from launcher.workers.process_group import ProcessGroup

logger = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        settings: CheckpointSettings,
        cadence: Cadence,
        process_group: ProcessGroup,
        clock: Callable[[], float] = time.monotonic,
        keeps_best: bool = False,
    ) -> None:
        self._settings, self.cadence = settings, cadence
        self._process_group, self._keeps_best = process_group, keeps_best
        self._clock, self._last_save = clock, clock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    @property
    def can_rescue(self) -> bool:
        """Whether a save is possible after an error.

        A save needs all processes, and after one's error the others may be waiting elsewhere.
        """
        return self._settings.keep_last > 0 and self._process_group.size == 1

    def is_due(self, done: int, is_best: bool, is_stopping: bool) -> bool:
        if self._writing is not None and self._writing.done():
            self.wait()  # a failed save should stop the run now, not at the next one
        if is_best and self._keeps_best:
            return True
        minutes = (self._clock() - self._last_save) / 60
        is_old = self._process_group.broadcast(
            minutes >= (self._settings.every_minutes or math.inf)
        )
        return self._settings.keep_last > 0 and (is_stopping or is_old or self.cadence.is_due(done))

    def save(self, writer: RunWriter, checkpoint: Checkpoint, best: int | None) -> None:
        self.wait()
        self._last_save = self._clock()
        self._writing = self._thread.submit(self._write, writer, checkpoint, best)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, writer: RunWriter, checkpoint: Checkpoint, best: int | None) -> None:
        for name, array in checkpoint.arrays.items():
            if name.startswith("trained.") and not np.isfinite(array).all():
                raise RunError(
                    f"step {checkpoint.steps_done - 1} left non-finite weights in {name}; "
                    "lower the learning rate"
                )
        if checkpoint.steps_done in writer.folder.saved_steps():
            # The run has begun by making up for an evaluation, which left the arrays as they were.
            checkpoints.write_host_state(writer, checkpoint)
        else:
            checkpoints.write(writer, checkpoint)
        logger.debug("saved a checkpoint after %d steps", checkpoint.steps_done)

        newest_first = writer.folder.saved_steps()[::-1]
        for steps_done in newest_first[self._settings.keep_last :]:
            if not (self._keeps_best and steps_done == best):
                writer.remove(writer.folder.checkpoint(steps_done))


def silence_repeats_of_save_errors() -> None:
    """Hide the libraries' tracebacks of a failed save, which would bury the run's own report."""
    logging.getLogger("absl").addFilter(_is_news)
    show = sys.unraisablehook

    def show_others(report: "sys.UnraisableHookArgs") -> None:
        # Orbax closes its loop at the first write that fails, and TensorStore's others end later.
        if str(report.exc_value) != "Event loop is closed":
            show(report)

    sys.unraisablehook = show_others


def _is_news(record: logging.LogRecord) -> bool:
    """False for the error that each of Orbax's threads logs, and the save raises anyway."""
    return "_SignalingThread.run() raised" not in str(record.msg)
