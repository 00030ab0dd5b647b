"""When to save and what to keep. Writing happens behind the training, one save at a time."""

import logging
import math
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from launcher.config.pretrained import FROZEN
from launcher.experiment.run import RunWriter
from launcher.trainer.checkpoints import store as checkpoints
from launcher.trainer.checkpoints.store import Checkpoint
from launcher.trainer.config.sections import CheckpointSettings
from launcher.trainer.plan.schedules import Cadence
from launcher.trainer.runners.protocol import Runner
from launcher.workers.allocator import return_freed_memory
from launcher.workers.process_group import ProcessGroup

logger = logging.getLogger(__name__)

# Fewer frozen weights than this stay in each checkpoint, which then needs nothing beside it.
MIN_SHARED_BYTES = 2**20
SECONDS_FOR_OTHER_RANKS = 15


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
        self._deadline = math.inf
        self.has_saved_frozen = False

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

    def save(
        self, writer: RunWriter | None, runner: Runner, state: Checkpoint, best: int | None
    ) -> None:
        """Copy this process's shards, and write them in the background. All processes call it.

        `state` has all but the arrays. Shards that are too large to copy are written at once.
        """
        self.wait()  # so that only one copy of the state is ever on the host
        self._last_save = self._clock()
        is_new = writer and state.steps_done not in writer.folder.saved_steps()
        scratch = self._process_group.broadcast(writer.scratch() if writer and is_new else None)
        if scratch is None:
            # The run has begun by making up for an evaluation, which left the arrays as they were.
            if writer:
                checkpoints.write_host_state(writer, state)
                self._drop_old(writer, best)
            return
        arrays = runner.own_pieces(with_frozen=not self.has_saved_frozen)
        is_in_place = any(array.is_in_place for array in arrays.values())
        frozen = {name: array for name, array in arrays.items() if name.startswith("frozen.")}
        to_write = []
        if sum(math.prod(x.shape) * x.dtype.itemsize for x in frozen.values()) >= MIN_SHARED_BYTES:
            arrays = {name: array for name, array in arrays.items() if name not in frozen}
            to_write.append((scratch.with_suffix(".frozen"), Checkpoint(0, frozen, {})))
            self.has_saved_frozen = True
        to_write.append(
            (scratch, replace(state, arrays=arrays, shares_frozen=self.has_saved_frozen))
        )
        self._writing = self._thread.submit(self._write, writer, to_write, best)
        if is_in_place:
            self.wait()
            return_freed_memory()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        """As `wait`, but after an error, when a rank that has died will never write its part."""
        self._deadline = self._clock() + SECONDS_FOR_OTHER_RANKS
        self.wait()

    def _write(
        self, writer: RunWriter | None, to_write: list[tuple[Path, Checkpoint]], best: int | None
    ) -> None:
        group = self._process_group
        while to_write:  # emptied, so that the copies are freed as soon as they are written
            scratch, checkpoint = to_write.pop(0)
            checkpoints.write_part(scratch, checkpoint, group.rank)
            if not writer:
                continue
            checkpoints.join_parts(
                scratch, checkpoint, group.size, lambda: self._clock() > self._deadline
            )
            target = writer.folder.checkpoint(checkpoint.steps_done)
            if to_write and (target := target.with_name(FROZEN)).exists():
                writer.remove(target)  # of an attempt that has left no checkpoint to share it
            checkpoints.commit(writer, scratch, target)
        if writer:
            logger.debug("saved a checkpoint after %d steps", checkpoint.steps_done)
            self._drop_old(writer, best)

    def _drop_old(self, writer: RunWriter, best: int | None) -> None:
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
