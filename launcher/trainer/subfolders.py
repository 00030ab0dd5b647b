"""The folders of a run that a task, a runner or the profiler fills anew each time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.experiment.run import RunWriter
from launcher.trainer.evaluation import Evaluator
from launcher.trainer.workload import Workload
from launcher.workers.attempt import Attempt


def evaluate_into(name: str, evaluator: Evaluator, attempt: Attempt) -> dict[str, float]:
    with replacing(attempt.writer, name) as folder:
        return evaluator(folder, attempt.note_progress)


@contextmanager
def running(workload: Workload, writer: RunWriter | None, reports: str) -> Iterator[None]:
    with replacing(writer, reports) as folder, workload.runner.running(folder):
        yield


@contextmanager
def replacing(writer: RunWriter | None, name: str) -> Iterator[Path]:
    """A folder whose files replace those of the time before, all at once."""
    if writer is None:
        yield Path()  # only the leader writes any
        return
    scratch, target = writer.scratch(), writer.folder.path / name
    scratch.mkdir()
    try:
        yield scratch
    finally:
        # Also after a failure: predictions may have taken hours, and a report may say why.
        if not any(scratch.iterdir()):
            scratch.rmdir()
        else:
            if target.exists():
                writer.remove(target)
            writer.commit(scratch, target)
