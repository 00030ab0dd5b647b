"""`launcher export`, in a worker: a run's saved weights as ONNX."""

from launcher.clusters.requests import Export
from launcher.config import pretrained
from launcher.config.targets import blaming
from launcher.errors import InputError
from launcher.experiment.run import RunFolder
from launcher.plan.run_plan import RunPlan
from launcher.runners.parameters import Parameters
from launcher.training.exporting import Exporter
from launcher.training.first_weights import read_tensors
from launcher.training.task_data import data_for_shapes
from launcher.training.tracing import make_batcher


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
