"""Writing a run's model: `model.onnx` when it finishes, and any format for `launcher export`."""

import logging
from pathlib import Path

import psutil

from launcher.config import pretrained
from launcher.config.targets import as_problem
from launcher.config.values import format_bytes
from launcher.errors import InputError
from launcher.experiment.run import RunFolder, RunWriter
from launcher.trainer.checkpoints.pretrained_weights import (
    kept_weights,
    named_weights,
    read_tensors,
)
from launcher.trainer.checkpoints.weight_exports import write_safetensors, write_transformers
from launcher.trainer.data.task_data import TaskData, data_for_shapes
from launcher.trainer.onnx.export_requests import EXPORT_FOLDER
from launcher.trainer.onnx.exporter import Exporter
from launcher.trainer.onnx.graph import data_file
from launcher.trainer.outputs import add_notes
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.requests import Export
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.tracing import fit_to_task, make_batcher
from launcher.trainer.workload import Workload
from launcher.workers.attempt import Attempt
from launcher.workers.process_group import ProcessGroup

logger = logging.getLogger(__name__)

MAX_REASONS = 3
COPIES_IN_AN_EXPORT = 4
MAX_GATHERED_BYTES = 2**31


def export_model(workload: Workload, attempt: Attempt) -> None:
    """Export the final weights. A failure is only a note. All processes must call it."""
    writer, process_group = attempt.writer, attempt.process_group
    if not workload.plan.config.export:
        return
    size = 4 * workload.traced.parameters.count
    if process_group.broadcast(_is_too_large(size, process_group)):
        note = (
            f"model.onnx was not written, as {format_bytes(size)} of weights may not fit this "
            "host; launcher export writes them, a layer at a time with --format hf"
        )
        add_notes(writer, [note])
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


def _is_too_large(size: int, process_group: ProcessGroup) -> bool:
    # A job's own limit may be far below what its node has free.
    is_past_job = process_group.size > 1 and size > MAX_GATHERED_BYTES
    return is_past_job or COPIES_IN_AN_EXPORT * size > psutil.virtual_memory().available


def remove_outdated(writer: RunWriter) -> None:
    """Remove the model and the validation of a run that had finished, and now trains on."""
    model = writer.folder.model_file
    folders = (writer.folder.path / name for name in ("validation", EXPORT_FOLDER))
    for path in filter(Path.exists, [*folders, model, data_file(model)]):
        writer.remove(path)


def export_run(plan: RunPlan, request: Export) -> None:
    """Export saved weights, in a worker of `launcher export`."""
    run = RunFolder(pretrained.home_of(request.weights))
    data = data_for_shapes(plan, run)
    try:
        with as_problem(f"task._target_={plan.config.task.target}", OSError):
            if request.format == "hf":
                weights = read_tensors(request.weights, may_be_lazy=True)[1]
                write_transformers(data.task, weights, run, request.target)
            elif request.format == "safetensors":
                write_safetensors(data.task, read_tensors(request.weights)[1], request.target)
            else:
                _write_onnx(fit_to_task(plan, data), data, request)
    except OSError as error:
        raise InputError(
            f"{request.target}: cannot be written ({error.strerror}); use --output"
        ) from None


def _write_onnx(plan: RunPlan, data: TaskData, request: Export) -> None:
    parameters = Parameters(data.task, plan.config.task)
    example = make_batcher(plan, data, range(plan.layout.machine.hosts)).example
    exporter = Exporter(plan.program, data.task, parameters, example, request.rows)
    exporter.write(read_tensors(request.weights)[1], request.target)
