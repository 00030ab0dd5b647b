"""What a run has to say about itself, in its log and its status."""

import logging
from collections.abc import Iterable

from launcher.experiment.files import to_json
from launcher.experiment.run import RunWriter
from launcher.trainer.checkpoints import pretrained_weights
from launcher.trainer.workload import Workload

logger = logging.getLogger(__name__)


def introduce(workload: Workload, writer: RunWriter | None) -> None:
    """Store what the task has kept, and say all that is known about the run so far."""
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
