"""Writing a run's `model.onnx`: when it finishes, and for `launcher export`."""

import logging
from pathlib import Path

from launcher.config import pretrained
from launcher.config.targets import as_problem
from launcher.errors import InputError
from launcher.experiment.run import RunFolder, RunWriter
from launcher.trainer.checkpoints.pretrained_weights import (
    kept_weights,
    named_weights,
    read_tensors,
)
from launcher.trainer.data.task_data import data_for_shapes
from launcher.trainer.onnx.exporter import Exporter
from launcher.trainer.onnx.graph import data_file
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.requests import Export
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.tracing import fit_to_task, make_batcher
from launcher.trainer.workload import Workload

logger = logging.getLogger(__name__)

MAX_REASONS = 3


def export_model(workload: Workload, writer: RunWriter | None) -> None:
    """Export the final weights. A failure is only a note. All processes must call it."""
    if not workload.plan.config.export:
        return
    state = workload.runner.export_result()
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
    """Remove the model and the validation of a run that had finished, and now trains on."""
    model = writer.folder.model_file
    for path in filter(Path.exists, [writer.folder.path / "validation", model, data_file(model)]):
        writer.remove(path)


def export_run(plan: RunPlan, request: Export) -> None:
    """Export saved weights, in a worker of `launcher export`."""
    settings = plan.config.task
    data = data_for_shapes(plan, RunFolder(pretrained.home_of(request.weights)))
    plan = fit_to_task(plan, data)
    with as_problem(f"task._target_={settings.target}"):
        parameters = Parameters(data.task, settings)
        example = make_batcher(plan, data, range(plan.layout.machine.hosts)).example
    weights = read_tensors(request.weights)[1]
    exporter = Exporter(plan.program, data.task, parameters, example, request.rows)
    try:
        exporter.write(weights, request.target)
    except OSError as error:
        raise InputError(
            f"{request.target}: cannot be written ({error.strerror}); use --output"
        ) from None
