"""What a run writes beside metrics and checkpoints: notes, kept files and replaced folders."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.experiment.files import to_json
from launcher.experiment.run import RunWriter
from launcher.trainer.checkpoints import pretrained_weights
from launcher.trainer.evaluation import Evaluator
from launcher.trainer.workload import Workload
from launcher.workers.attempt import Attempt

logger = logging.getLogger(__name__)


def record_start(workload: Workload, writer: RunWriter | None) -> None:
    """Store the files that the task has kept, and log the notes on its data and weights."""
    if writer is None:
        return
    files, notes = dict(workload.data.cache.kept), list(workload.data.cache.notes)
    if (pretrained := workload.pretrained_weights) and not writer.folder.saved_steps():
        files[pretrained_weights.RECORD] = to_json(pretrained.record(), indent=1).encode()
        notes.append(pretrained.describe())
    elif record := pretrained_weights.stored_record(writer.folder):
        notes.append(pretrained_weights.describe_record(record))
    for name, content in files.items():
        (writer.folder.path / name).parent.mkdir(exist_ok=True)
        writer.write(writer.folder.path / name, content)
    add_notes(writer, [*writer.status.notes, *notes])


def add_notes(writer: RunWriter | None, notes: Iterable[str]) -> None:
    if writer:
        notes = list(dict.fromkeys(notes))
        for note in notes:
            logger.info("note: %s", note)
        writer.add_notes(*notes)


def evaluate_into(name: str, evaluator: Evaluator, attempt: Attempt, step: int) -> dict[str, float]:
    """Evaluate, with the task's files going to the run's folder of this name."""
    with replacing(attempt.writer, name) as folder:
        return evaluator(folder, step, attempt.note_progress)


@contextmanager
def running(workload: Workload, writer: RunWriter | None, reports: str) -> Iterator[None]:
    """Keep the runner running, with its device's reports going to the folder of this name."""
    with replacing(writer, reports) as folder, workload.runner.running(folder):
        yield


@contextmanager
def replacing(writer: RunWriter | None, name: str) -> Iterator[Path]:
    """A folder whose files replace those of the time before, all at once."""
    if writer is None:
        with tempfile.TemporaryDirectory() as dropped:  # only the leader's files count
            yield Path(dropped)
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
