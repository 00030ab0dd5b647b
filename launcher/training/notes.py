"""What a run has to say about itself, in its log and its status."""

import logging
from collections.abc import Iterable

from launcher.experiment.run import RunWriter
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
        writer.add_notes(*notes)
