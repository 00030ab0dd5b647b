"""Choosing the weights that `launcher export` writes, and asking workers to. It needs no JAX."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from launcher.apps.protocol import plan_stored
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import result_weights
from launcher.trainer.requests import Export
from launcher.workers.allocation import Allocation
from launcher.workers.worker_process import WorkerProcess

# In a folder of their own, since safetensors at the top of a run count among its weights.
EXPORT_FOLDER = "export"
DEFAULT_TARGETS = {
    "onnx": "model.onnx",
    "safetensors": f"{EXPORT_FOLDER}/model.safetensors",
    "hf": f"{EXPORT_FOLDER}/hf",
}


def plan_exports(
    runs: Sequence[RunFolder], step: int | None, output: Path | None, rows: int, format: str
) -> tuple[list[Export], list[str]]:
    """A request for each run that can be exported, and the problems of the others."""
    requests, problems = [], []
    for run in runs:
        try:
            target = (output or run.path / DEFAULT_TARGETS[format]).absolute()
            weights = weights_to_export(run, step, is_in_place=not output)
            origin = run.provenance().origin
            requests.append(
                Export(plan_stored(run.config()), origin, weights, target, rows, format)
            )
        except InputError as error:
            problems += error.problems
    return requests, problems


def run_exports(requests: Sequence[Export]) -> Iterator[Path]:
    """Yields each file once it is written. Runs with the same origin share a worker."""
    for origin in dict.fromkeys(request.origin for request in requests):
        yield from _export(origin, [request for request in requests if request.origin == origin])


def weights_to_export(run: RunFolder, step: int | None, is_in_place: bool) -> Path:
    if not plan_stored(run.config()).has_step_checkpoints:
        raise InputError(f"{run.path}: its program saves its own model; export it from there")
    if is_in_place:
        run.refuse_if_live()
    saved, result = run.saved_steps(), result_weights(run)
    if step is None:
        if result is None:
            raise InputError(f"{run.path}: has saved no weights; let it run until it does")
        return result
    if step not in saved:
        there = f"use {' or '.join(map(str, saved))}" if saved else "it has none"
        raise InputError(f"--step={step}: {run.path} has no such checkpoint; {there}")
    if is_in_place and run.checkpoint(step) != result:
        raise InputError(
            f"--step={step}: the model in {run.path} is for the run's result; use --output"
        )
    return run.checkpoint(step)


def _export(origin: Origin, requests: Sequence[Export]) -> Iterator[Path]:
    with closing(WorkerProcess(Allocation().with_environment(origin.environment))) as worker:
        for request in requests:
            reply = worker.ask(request)
            refuse(reply.problems)
            if failure := reply.failure or reply.death:
                raise RunError(f"{failure} while exporting {request.weights}")
            yield request.target
