"""The `model.onnx` that a run leaves when it finishes."""

import logging
from pathlib import Path

from launcher.experiment.run import RunWriter
from launcher.trainer.checkpoints.pretrained_weights import kept_weights, named_weights
from launcher.trainer.onnx.saving import data_file
from launcher.trainer.workload import Workload

logger = logging.getLogger(__name__)

MAX_REASONS = 3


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
        reason = "; ".join(str(error).splitlines()[:MAX_REASONS])
        warning = f"model.onnx was not written: {reason}"
        logger.warning("%s", warning)
        writer.add_notes(warning)


def remove_outdated(writer: RunWriter) -> None:
    """For a run that had finished, and now trains on."""
    model = writer.folder.model_file
    for path in filter(Path.exists, [writer.folder.path / "validation", model, data_file(model)]):
        writer.remove(path)
