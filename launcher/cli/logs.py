"""`launcher logs FOLDER`."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from launcher.cli.arguments import count, folder_parser
from launcher.experiment.files import Tail
from launcher.experiment.folder import Experiment
from launcher.experiment.run import RunFolder

POLL_SECONDS = 0.5
LINES_OF_SEVERAL = 10


def main(words: Sequence[str]) -> int:
    parser = folder_parser("logs", "Print one run's log, or the ends of several.")
    parser.add_argument("-n", "--lines", type=count, metavar="N", help="only the last N of each")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the runs end")
    parser.add_argument("--failed", action="store_true", help="only the runs that have failed")
    arguments = parser.parse_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    last = LINES_OF_SEVERAL if arguments.lines is None and runs[1:] else arguments.lines
    printer = _Printer(has_headings=len(runs) != 1)
    while True:
        is_active = experiment.launchers() or any(run.owner() for run in runs)
        for run in runs:
            if not arguments.failed or run.status().state in ("failed", "lost"):
                printer.print_news(run, last)
        if not (arguments.follow and is_active):
            break
        time.sleep(POLL_SECONDS)
        runs, last = Experiment.find(arguments.folder)[1], None
    if printer.current is None:
        print("There is no such log yet.", file=sys.stderr)
    return 0


class _Printer:
    def __init__(self, has_headings: bool) -> None:
        self._has_headings = has_headings
        self._tails: dict[Path, Tail] = {}
        self.current: Path | None = None

    def print_news(self, run: RunFolder, last: int | None) -> None:
        for file in [run.log_file, *sorted(run.path.glob("log-*.txt"))]:
            lines = self._tails.setdefault(file, Tail(file)).new_lines()
            lines = lines if last is None else lines[max(len(lines) - last, 0) :]
            if lines and file != self.current and (self._has_headings or self.current):
                print(f"==> {run.path.name}/{file.name} <==")
            self.current = file if lines else self.current
            for line in lines:
                print(line.decode(errors="replace"))
        sys.stdout.flush()
