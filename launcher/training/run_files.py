"""What a workload leaves in its run's folder, beside metrics and checkpoints."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.experiment.run import RunWriter
from launcher.interchange.to_onnx.saving import data_file
from launcher.training.attempt import Attempt
from launcher.training.evaluation import Evaluator
from launcher.training.first_weights import kept_weights, named_weights
from launcher.training.workload import Workload

logger = logging.getLogger(__name__)

MOST_REASONS = 3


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


def evaluate_into(name: str, evaluator: Evaluator, attempt: Attempt) -> dict[str, float]:
    with replacing(attempt.writer, name) as folder:
        return evaluator(folder, attempt.note_progress)


@contextmanager
def running(workload: Workload, writer: RunWriter | None, reports: str) -> Iterator[None]:
    with replacing(writer, reports) as folder, workload.runner.running(folder):
        yield


def export_model(workload: Workload, writer: RunWriter | None) -> None:
    """All processes must call it. A run that has finished stands, whatever happens here."""
    if not workload.plan.config.export:
        return
    state = workload.runner.export()
    if writer is None:
        return
    weights = dict(named_weights(state)) | kept_weights(writer.folder)
    try:
        scratch = writer.scratch()
        scratch.mkdir()
        workload.exporter.write(weights, writer.folder.model_file, scratch)
    except Exception as error:
        reason = "; ".join(str(error).splitlines()[:MOST_REASONS])
        warning = f"model.onnx was not written: {reason}"
        logger.warning("%s", warning)
        writer.add_notes(warning)


def remove_outdated(writer: RunWriter) -> None:
    """For a run that had finished, and now trains on."""
    model = writer.folder.model_file
    for path in filter(Path.exists, [writer.folder.path / "validation", model, data_file(model)]):
        writer.remove(path)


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
