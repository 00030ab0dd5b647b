"""`launcher report FOLDER`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.cli.arguments import add_ranking_flags, folder_parser
from launcher.cli.watching import current_results
from launcher.distribution import has_trainer
from launcher.errors import InputError
from launcher.experiment.files import write_atomically
from launcher.experiment.folder import Experiment
from launcher.experiment.ranking import choose_ranking
from launcher.experiment.run import RunFolder
from launcher.report.charts import Chart
from launcher.report.page import render


def main(words: Sequence[str]) -> int:
    parser = folder_parser("report", "Write one HTML page, which needs no network or server.")
    add_ranking_flags(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="in place of FOLDER/report.html"
    )
    arguments = parser.parse_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    results = current_results(experiment, runs)
    ranking = choose_ranking(results, arguments.sort, arguments.goal)
    page = render(experiment, results, ranking, _norm_charts)
    file = (arguments.output or arguments.folder / "report.html").absolute()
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
