"""`launcher export FOLDER`."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from launcher.apps.protocol import plan_stored
from launcher.cli.arguments import count, folder_parser
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
from launcher.experiment.relocation import follow_move
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import result_weights
from launcher.trainer.requests import Export
from launcher.workers.allocation import Allocation
from launcher.workers.worker_process import WorkerProcess

MAX_ROWS = 65_536


def main(words: Sequence[str]) -> int:
    parser = folder_parser("export", "Write each run's result, its best or last weights, as ONNX.")
    parser.add_argument("--step", type=count, metavar="N", help="the checkpoint after N steps")
    parser.add_argument(
        "--batch-size", type=count, default=1, metavar="N", help="examples per call; 1 if left out"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="in place of the run's model.onnx"
    )
    arguments = parser.parse_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    follow_move(experiment)
    if not 0 < arguments.batch_size <= MAX_ROWS:
        raise InputError(f"--batch-size={arguments.batch_size}: should be 1 to {MAX_ROWS:,}")
    if arguments.output and len(runs) != 1:
        raise InputError(f"--output: names one file for {len(runs)} runs; name one run's folder")
    if arguments.output and arguments.output.suffix.lower() != ".onnx":
        raise InputError(f"--output={arguments.output}: should name a file that ends in .onnx")

    requests, problems = [], []
    for run in runs:
        try:
            target = (arguments.output or run.model_file).absolute()
            weights = _weights_of(run, arguments.step, is_in_place=not arguments.output)
            origin = run.provenance().origin
            requests.append(
                Export(plan_stored(run.config()), origin, weights, target, arguments.batch_size)
            )
        except InputError as error:
            problems += error.problems
    if not requests:
        raise InputError(*problems or [f"{arguments.folder}: has no runs; launch some"])
    for problem in problems:
        print(f"left out: {problem}", file=sys.stderr)
    for origin in dict.fromkeys(request.origin for request in requests):
        _export(origin, [request for request in requests if request.origin == origin])
    return 0


def _weights_of(run: RunFolder, step: int | None, is_in_place: bool) -> Path:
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
        raise InputError(f"--step={step}: {run.model_file} is for the run's result; use --output")
    return run.checkpoint(step)


def _export(origin: Origin, requests: Sequence[Export]) -> None:
    with closing(WorkerProcess(Allocation().with_environment(origin.environment))) as worker:
        for request in requests:
            reply = worker.ask(request)
            refuse(reply.problems)
            if failure := reply.failure or reply.death:
                raise RunError(f"{failure} while exporting {request.weights}")
            print(request.target)
