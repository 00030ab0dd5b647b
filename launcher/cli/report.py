"""`launcher report FOLDER...`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.cli.selection import selection_of, selection_parser
from launcher.distribution import has_trainer
from launcher.errors import InputError
from launcher.experiment.files import write_atomically
from launcher.experiment.run import RunFolder
from launcher.report.curves import Chart
from launcher.report.page import render


def main(words: Sequence[str]) -> int:
    parser = selection_parser("report", "Write one HTML page, which needs no network or server.")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="in place of FOLDER/report.html"
    )
    arguments = parser.parse_intermixed_args(words)

    chosen, folders = selection_of(arguments), arguments.folders
    if arguments.where and not chosen.results:
        raise InputError(f"--where {' and '.join(arguments.where)}: no run meets that")
    page = render(chosen.experiments, chosen.results, chosen.ranking, chosen.groups, _norm_charts)
    file = (arguments.output or (Path() if folders[1:] else folders[0]) / "report.html").absolute()
    try:
        write_atomically(file, page)
    except OSError as error:
        raise InputError(f"{file}: cannot be written ({error.strerror}); use --output") from None
    print(file)
    return 0


def _norm_charts(run: RunFolder) -> Iterator[Chart]:
    """Reading saved tensors takes the trainer's libraries. Without them, the page has no norms."""
    if has_trainer():
        from launcher.trainer.debug.norms import norm_charts

        yield from norm_charts(run)
