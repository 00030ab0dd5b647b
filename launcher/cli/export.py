"""`launcher export FOLDER`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.cli.arguments import count, folder_parser
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.relocation import follow_move
from launcher.experiment.run import RunFolder
from launcher.trainer.onnx.export_requests import DEFAULT_TARGETS, plan_exports, run_exports

MAX_ROWS = 65_536


def main(words: Sequence[str]) -> int:
    parser = folder_parser("export", "Write each run's result, its best or last weights.")
    parser.add_argument(
        "--format",
        choices=DEFAULT_TARGETS,
        default="onnx",
        help="onnx if left out; hf is a folder that Transformers loads",
    )
    parser.add_argument("--step", type=count, metavar="N", help="the checkpoint after N steps")
    parser.add_argument(
        "--batch-size", type=count, default=1, metavar="N", help="examples per call; 1 if left out"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="PATH", help="in place of the run's own folder"
    )
    arguments = parser.parse_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    follow_move(experiment)
    if not 0 < arguments.batch_size <= MAX_ROWS:
        raise InputError(f"--batch-size={arguments.batch_size}: should be 1 to {MAX_ROWS:,}")
    if arguments.output and len(runs) != 1:
        raise InputError(f"--output: names one file for {len(runs)} runs; name one run's folder")
    output, format = arguments.output, arguments.format
    if output and format != "hf" and output.suffix.lower() != f".{format}":
        raise InputError(f"--output={output}: should name a file that ends in .{format}")
    if output and format == "safetensors" and RunFolder(output.absolute().parent).is_frozen:
        raise InputError(f"--output={output}: would count among that run's weights; leave it out")
    if format != "onnx" and arguments.batch_size != 1:
        raise InputError(f"--batch-size: does nothing with --format {format}; leave it out")

    requests, problems = plan_exports(runs, arguments.step, output, arguments.batch_size, format)
    if not requests:
        raise InputError(*problems or [f"{arguments.folder}: has no runs; launch some"])
    for problem in problems:
        print(f"left out: {problem}", file=sys.stderr)
    for file in run_exports(requests):
        print(file)
    return 0
