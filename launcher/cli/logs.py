"""`launcher logs FOLDER`."""

import codecs
import functools
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher.cli.arguments import count, folder_parser
from launcher.cli.watching import JobPoller
from launcher.clusters.protocol import queue_for
from launcher.errors import InputError
from launcher.experiment.files import BLOCK_BYTES, start_of_last_lines
from launcher.experiment.folder import Experiment
from launcher.experiment.jobs import Job, job_arrays
from launcher.experiment.mounts import retrying_stale
from launcher.experiment.run import RunFolder

POLL_SECONDS = 0.5
LINES_OF_SEVERAL = 10
MAX_JOBS = 10


def main(words: Sequence[str]) -> int:
    parser = folder_parser("logs", "Print one run's log, or the ends of several.")
    parser.add_argument("-n", "--lines", type=count, metavar="N", help="only the last N of each")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the runs end")
    parser.add_argument("--failed", action="store_true", help="only the runs that have failed")
    arguments = parser.parse_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    last = LINES_OF_SEVERAL if arguments.lines is None and runs[1:] else arguments.lines
    printer = _Printer(has_headings=len(runs) != 1)
    poller = JobPoller(experiment)
    while True:
        queued = poller.look()
        is_queued = not queued.problems and (queued.is_searching or any(map(queued.will_run, runs)))
        is_active = is_queued or experiment.launchers() or any(run.owner() for run in runs)
        is_final = not (arguments.follow and is_active)
        for run in runs:
            if not arguments.failed or run.status().state in ("failed", "lost"):
                printer.print_news(run, last, is_final)
        if is_final:
            break
        time.sleep(POLL_SECONDS)
        # A log that begins from now on is shown whole. A run that fails has had its log all along.
        runs, last = Experiment.find(arguments.folder)[1], last if arguments.failed else None
    for job in _jobs_to_show(experiment, runs):
        printer.print_job(
            job, LINES_OF_SEVERAL if arguments.lines is None and runs[1:] else arguments.lines
        )
    if printer.current is None:
        print("There is no such log yet.", file=sys.stderr)
    return 0


def _jobs_to_show(experiment: Experiment, runs: Sequence[RunFolder]) -> list[Job]:
    """A job's own output explains a run that never started, or ended without a word."""
    jobs = {job.ticket: job for array in job_arrays(experiment) for job in array.jobs}
    statuses = (run.status() for run in runs)
    tickets = (each.job for each in statuses if each.state in ("failed", "lost") or not runs[1:])
    searching = (ticket for ticket, job in jobs.items() if job.array.is_search and not runs)
    return [jobs[each] for each in dict.fromkeys([*tickets, *searching]) if each in jobs][:MAX_JOBS]


class _Printer:
    def __init__(self, has_headings: bool) -> None:
        self._has_headings = has_headings
        self._offsets: dict[Path, int] = {}
        self._is_in_a_line = False
        self.current: Path | None = None

    def print_news(self, run: RunFolder, last: int | None, is_final: bool) -> None:
        """Of a file that is new to us, only the `last` lines."""
        for file in [run.log_file, *sorted(run.path.glob("log-*.txt"))]:
            with suppress(FileNotFoundError):
                retrying_stale(functools.partial(self._print_file, file, last, is_final))
        if is_final:
            self._end_line()
        sys.stdout.flush()

    def _print_file(self, file: Path, last: int | None, is_final: bool) -> None:
        if file not in self._offsets:
            self._offsets[file] = 0 if last is None else start_of_last_lines(file, last)
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        with file.open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            while (start := stream.seek(self._offsets[file])) < size:
                block = stream.read(min(size - start, BLOCK_BYTES))
                if len(block) < BLOCK_BYTES and not is_final:  # a line may be half written
                    block = block[: block.rfind(b"\n") + 1]
                if not block:
                    return
                if file != self.current and (self._has_headings or self.current):
                    self._end_line()
                    print(f"==> {file.parent.name}/{file.name} <==")
                sys.stdout.write(decode(block))
                self.current, self._is_in_a_line = file, not block.endswith(b"\n")
                self._offsets[file] += len(block)

    def _end_line(self) -> None:
        if self._is_in_a_line:
            print()
        self._is_in_a_line = False

    def print_job(self, job: Job, last: int | None) -> None:
        try:
            lines = queue_for(job.array.settings).scheduler().output(job, last).splitlines()
        except InputError as error:
            lines = error.problems
        if lines := lines if last is None else lines[max(len(lines) - last, 0) :]:
            print(f"==> job {job.ticket} <==", *lines, sep="\n")
            self.current = job.log_file
