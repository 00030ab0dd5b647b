"""What a workload leaves in its run's folder, beside metrics and checkpoints."""

import logging
from collections.abc import Iterable
from pathlib import Path

from launcher.experiment.run import RunWriter
from launcher.training.attempt import Attempt
from launcher.training.evaluation import Evaluator
from launcher.training.workload import Workload

logger = logging.getLogger(__name__)


def introduce(workload: Workload, writer: RunWriter | None) -> None:
    """Store what the task has kept, and say all that is known about the run so far."""
    if writer is None:
        return
    files, notes = dict(workload.data.cache.kept), list(workload.data.cache.notes)
    if first := workload.first_weights:
        if not writer.folder.saved_steps():  # else they are not what it goes on from
            files["init_from.json"] = first.to_text().encode()
        notes.append(first.describe())
    for name, content in files.items():
        writer.write(writer.folder.path / name, content)
    add_notes(writer, [*writer.status.notes, *notes])


def add_notes(writer: RunWriter | None, notes: Iterable[str]) -> None:
    if writer:
        notes = list(dict.fromkeys(notes))
        for note in notes:
            logger.info("note: %s", note)
        writer.update(notes=list(dict.fromkeys([*writer.status.notes, *notes])))


def evaluate_into(name: str, evaluator: Evaluator, attempt: Attempt) -> dict[str, float]:
    """The files that the task writes replace those of the evaluation before, all at once."""
    if (writer := attempt.writer) is None:
        return evaluator(Path())  # only the leader scores
    scratch, target = writer.scratch(), writer.folder.path / name
    scratch.mkdir()
    try:
        return evaluator(scratch, attempt.note_progress)
    finally:
        # Also when scoring has failed, since the predictions may have taken hours.
        if not any(scratch.iterdir()):
            scratch.rmdir()
        else:
            if target.exists():
                writer.remove(target)
            writer.commit(scratch, target)
