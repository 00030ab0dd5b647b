"""Watching a running program: stopping it on request or if it stalls, and saying how it ended."""

import itertools
import os
import re
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Protocol

from launcher.apps.program.metrics import ProgramMetrics
from launcher.config.secrets import masked
from launcher.errors import describe_exit
from launcher.experiment.files import Tail
from launcher.workers.attempt import Attempt, Ending
from launcher.workers.keeper import Keeper, marked_processes, signal_marked
from launcher.workers.watchdog import describe_stall

POLL_SECONDS = 0.1
# A longer gap between two polls means that we were suspended, and most likely the script too.
MAX_TICK_SECONDS = 2.0
# Output with secrets in it reaches the log through a thread that masks them.
LOG_DELAY_SECONDS = 0.2
SCANS_PER_LIMIT = 4
FILES_PER_TICK = 2000
# What the launcher itself keeps touching in a run's folder.
KEPT_FRESH = (".lease", "status.json")
QUOTED_BYTES, MAX_QUOTE_LENGTH, LAST_LINES = 2**16, 300, 10


class Process(Protocol):
    """One rank of a program: the part of `subprocess.Popen` that is needed to watch it."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...

    def terminate(self) -> None: ...


Processes = dict[int, Process]


class Supervisor:
    """Watches a program. Every worker of the run has one, and they take each decision together."""

    def __init__(
        self, attempt: Attempt, keeper: Keeper, metrics: ProgramMetrics, grace_seconds: float
    ) -> None:
        self._attempt, self._process_group, self._keeper = attempt, attempt.process_group, keeper
        self._metrics, self._grace_seconds = metrics, grace_seconds
        request, rank = attempt.request, attempt.process_group.rank
        self._log_file = request.folder.rank_log_file(rank) if rank else request.folder.log_file
        self._log_start = self._log_size()
        is_shown = attempt.writer and not request.is_quiet
        self._echo = Tail(self._log_file, self._log_start) if is_shown else None
        self._log_sizes: list[int] = []
        limit, warning = request.config.stall_limit()[0], request.config.stall_warning_seconds()
        shortest = min(limit, warning)
        ignored = (*KEPT_FRESH, *attempt.trackers.busy_folders)
        self._idle_timer = IdleTimer(
            request.folder.path, limit, shortest / SCANS_PER_LIMIT, ignored
        )

    def watch(self, processes: Processes) -> Ending:
        attempt, process_group = self._attempt, self._process_group
        while (codes := self._poll(processes)) is not None:
            # A scheduler signals the program too, which may have saved and left with status 0.
            if set(codes.values()) == {0} and not process_group.any(attempt.is_signalled):
                return {"state": "finished"}
            if attempt.is_asked_to_stop():
                self._stop(processes)
                break
            if failed := [(rank, code) for rank, code in codes.items() if code]:
                rank, code = failed[0]
                subject = f"rank {rank} of the script" if len(codes) > 1 else "the script"
                own = self._exception(code) if rank in processes else ""
                quote = "".join(process_group.all_gather(own and f": {own}"))
                reason = describe_exit(subject, code) + quote
                # With this status, a script asks for another start.
                kind = "machine" if code == os.EX_TEMPFAIL else "program"
                return {"state": "failed", "reason": reason, "failure_kind": kind}
            if process_group.any(self._idle_timer.is_too_long):
                self._stop(processes)
                return {"state": "failed", "reason": describe_stall(attempt.request.config)}
            _pause(processes)
        return {"state": "cancelled"}

    def _poll(self, processes: Processes) -> dict[int, int | None] | None:
        """Every rank's exit status. None if the lease is lost: then even a last save does harm."""
        writer = self._attempt.writer
        codes = {rank: process.poll() for rank, process in processes.items()}
        own = codes, self._log_size(), writer is not None and writer.is_lost
        all_codes, log_sizes, losses = zip(*self._process_group.all_gather(own), strict=True)
        if any(losses):
            return None
        self._keeper.keep_alive()
        if writer:
            has_printed, self._log_sizes = list(log_sizes) != self._log_sizes, list(log_sizes)
            # A program that has never reported gives no way to tell working from hanging.
            is_busy = self._metrics.read() or has_printed or not self._metrics.has_reported
            if self._idle_timer.tick(is_busy):
                writer.note_progress()
        if self._echo:
            sys.stdout.buffer.write(self._echo.new_bytes())
            sys.stdout.buffer.flush()
        return {rank: code for each in all_codes for rank, code in each.items()}

    def _stop(self, processes: Processes) -> None:
        """Send SIGTERM, and wait for the grace time at most."""
        for process in processes.values():
            process.terminate()
        deadline, is_passed_on = time.monotonic() + self._grace_seconds, False
        while self._poll(processes) is not None:
            self._attempt.note_progress()
            codes = [process.poll() for process in processes.values()]
            is_running = None in codes
            # A wrapper such as `sh train.sh` dies at once, and the real program has yet to hear.
            if not is_running and -signal.SIGTERM in codes:
                if not is_passed_on:
                    signal_marked(self._keeper.mark, signal.SIGTERM)
                is_passed_on, is_running = True, bool(marked_processes(self._keeper.mark))
            if not self._process_group.any(is_running and time.monotonic() < deadline):
                return
            time.sleep(POLL_SECONDS)

    def _log_size(self) -> int:
        try:
            return self._log_file.stat().st_size
        except OSError:  # the run has been deleted or taken over
            return 0

    def _exception(self, code: int) -> str:
        if code < 0:
            return ""
        time.sleep(LOG_DELAY_SECONDS)
        start = max(self._log_start, self._log_size() - QUOTED_BYTES)
        output = Tail(self._log_file, start).new_bytes().decode(errors="replace")
        # Python leaves with status 1. With another, an earlier traceback was probably handled.
        lines = output.splitlines()[0 if code == 1 else -LAST_LINES :]
        return masked(last_exception(lines))[:MAX_QUOTE_LENGTH]


def _pause(processes: Processes) -> None:
    """Wait until the next poll, or less if the program ends. Short runs would add it up."""
    if (running := next((x for x in processes.values() if x.poll() is None), None)) is None:
        time.sleep(POLL_SECONDS)
        return
    with suppress(TimeoutExpired):
        running.wait(POLL_SECONDS)


def last_exception(lines: list[str]) -> str:
    """The line that names the exception of the last Python traceback, or argparse's complaint."""
    found, is_in_traceback = "", False
    for line in lines:
        # Without colours, torch's "[rank0]: ", and the margin of an exception group.
        line = re.sub(r"^(\[\w+\]: )?( *\| )?", "", re.sub(r"\x1b\[[\d;]*m", "", line))
        if re.match(r'  File ".*", line \d+', line):
            is_in_traceback = True
        elif is_in_traceback and re.match(r"[A-Za-z_][\w.<>]*(:( |$)|$)", line):
            # torchrun ends with a traceback of its own, which says only that a worker failed.
            found = found if found and "ChildFailedError" in line else line.strip()
            is_in_traceback = False
    is_usage_error = bool(lines) and re.match(r"\S+: error: ", lines[-1])
    return lines[-1] if is_usage_error else found


class IdleTimer:
    """How long a program has shown no sign of work. Writing files in its run's folder is one.

    The folder may be large, so it is scanned only during a silence, and a part at each tick.
    """

    def __init__(
        self,
        folder: Path,
        limit_seconds: float,
        scan_every_seconds: float,
        ignored: Collection[str] = KEPT_FRESH,
    ) -> None:
        self._ignored = ignored
        self._folder, self._limit, self._scan_every = folder, limit_seconds, scan_every_seconds
        self._last_tick = time.monotonic()
        self._seconds = self._seconds_at_scan = 0.0
        self._scan: Iterator[int] | None = None
        self._checksum = self._checksum_so_far = 0
        self.is_too_long = False

    def tick(self, is_busy: bool) -> bool:
        """Advance the timer, and return whether to report progress to the launcher's watchdog."""
        before, self._last_tick = self._last_tick, time.monotonic()
        self._seconds += min(self._last_tick - before, MAX_TICK_SECONDS)
        if is_busy or self._have_files_changed():
            self._seconds = self._seconds_at_scan = 0.0
            self._scan, self.is_too_long = None, False
            return True
        self.is_too_long = self._scan is None and self._seconds_at_scan >= self._limit
        return self._seconds > self._limit  # or it would not wait for the last scan

    def _have_files_changed(self) -> bool:
        if self._scan is None:
            if self._seconds < min(self._seconds_at_scan + self._scan_every, self._limit):
                return False
            self._scan, self._checksum_so_far = _file_hashes(self._folder, self._ignored), 0
            self._seconds_at_scan = self._seconds
        hashes = list(itertools.islice(self._scan, FILES_PER_TICK))
        self._checksum_so_far += sum(hashes)
        if len(hashes) == FILES_PER_TICK:
            return False
        before, self._checksum, self._scan = self._checksum, self._checksum_so_far, None
        return self._checksum != before


def _file_hashes(folder: str | Path, ignored: Collection[str] | None = None) -> Iterator[int]:
    """A hash of each file's path, size and time. Only the top folder is given `ignored` names."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if ignored and entry.name in ignored:
                continue
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=ignored is not None):
                    yield from _file_hashes(entry.path)
                else:
                    stat = entry.stat(follow_symlinks=False)
                    yield hash((entry.path, stat.st_size, stat.st_mtime_ns))
