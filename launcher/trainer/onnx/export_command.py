"""`launcher export`, in a worker: a run's saved weights as ONNX."""

from launcher.config import pretrained
from launcher.config.targets import blaming
from launcher.errors import InputError
from launcher.experiment.run import RunFolder
from launcher.trainer.checkpoints.pretrained_weights import read_tensors
from launcher.trainer.data.task_data import data_for_shapes
from launcher.trainer.onnx.exporting import Exporter
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.requests import Export
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.tracing import make_batcher


def export_run(plan: RunPlan, request: Export) -> None:
    settings = plan.config.task
    data = data_for_shapes(plan, RunFolder(pretrained.home_of(request.weights)))
    with blaming(f"task._target_={settings.target}"):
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
