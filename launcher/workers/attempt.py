"""One attempt at a run: from taking its folder to writing down how it ended."""

import dataclasses
import errno
import faulthandler
import logging
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from launcher.config.secrets import masked
from launcher.errors import Diverged, InputError, RunError, disk_fault
from launcher.experiment.files import to_json
from launcher.experiment.fingerprints import describe_input
from launcher.experiment.mounts import open_growing
from launcher.experiment.run import ACTIVE, FailureKind, RunWriter, Stop
from launcher.experiment.run_inputs import changed_inputs
from launcher.trackers.tracker import Trackers
from launcher.wording import first_line
from launcher.workers.logs import file_handler, logging_to, masking, output_to
from launcher.workers.process_group import DistributedGroup, ProcessGroup, RankFailure
from launcher.workers.requests import Train
from launcher.workers.signals import DUMP_SIGNAL
from launcher.workers.watchdog import watching_for_a_stall

logger = logging.getLogger(__name__)

SPARE_BYTES = 2**16
TRACEBACK_BYTES = 2**20
# A disk or a file server has failed. A full disk is not here: it would be full at a retry too.
IO_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN)

# The changes to the status with which an attempt ends.
Ending = dict[str, Any]


@dataclass
class Attempt:
    """Of several processes, only the leader has a writer and trackers."""

    request: Train
    process_group: ProcessGroup
    signalled_stop: Callable[[], Stop | None]
    machine_fault: Callable[[Exception], str | None] = lambda error: None  # as in `AppWorker`
    writer: RunWriter | None = None
    log: IO[str] | None = None
    trackers: Trackers = dataclasses.field(default_factory=Trackers)
    has_crashed: bool = False
    # Given up at a failure, so that a full disk can take its reason.
    _spare_room: Path | None = None

    def run(self, work: Callable[["Attempt"], Ending]) -> None:
        """Raises a `RunError` only if another process has the run. Else status.json tells."""
        folder = self.request.folder
        if not self.process_group.is_leader:
            if self.process_group.broadcast(False):
                rank_log = open_growing(folder.rank_log_file(self.process_group.rank))
                with self._logging_to(rank_log):
                    self._work_or_explain(work)
            return

        try:
            self.writer = folder.take(self.request.config.cluster.lease_seconds)
        except (InputError, OSError) as error:
            self.process_group.broadcast(False)
            raise RunError(disk_fault(error) or str(error)) from None
        with self.writer as writer:
            # While it waited for its turn, the run may have been cancelled, or done by another.
            if self.process_group.broadcast(
                writer.status.state in ACTIVE and self._has_its_inputs(writer)
            ):
                self._lead(writer, work)

    @property
    def is_signalled(self) -> bool:
        return self.signalled_stop() is not None

    def is_asked_to_stop(self) -> bool:
        """All processes get the same answer."""
        is_lost = self.writer is not None and self.writer.is_lost
        return self.process_group.any(is_lost or self.stop() is not None)

    def check_in(self) -> bool:
        """After a piece of work: note the progress, and learn whether to stop."""
        self.note_progress()
        return self.is_asked_to_stop()

    def note_progress(self) -> None:
        if self.writer:
            self.writer.note_progress()

    def stop(self) -> Stop | None:
        requested = self.request.folder.requested_stop() if self.writer else None
        return requested or self.signalled_stop()

    def _has_its_inputs(self, writer: RunWriter) -> bool:
        """If one has changed since the launch, the run is marked as failed."""
        try:
            changed = self._changed_inputs(has_begun=bool(writer.folder.saved_steps()))
            reason = changed and (
                f"{changed[0]} has changed since the launch; put it back or resume with --adopt. "
                "If the program itself writes there, list it in ignore_changes"
            )
        except InputError as error:
            reason = str(error)
        if reason:
            writer.update(state="failed", reason=reason)
        return not reason

    def _changed_inputs(self, has_begun: bool) -> list[str]:
        request = self.request
        changed = changed_inputs(request.folder, request.spec, request.origin, has_begun)
        return [describe_input(name) for name in changed]

    def _mark_if_inputs_changed(self, writer: RunWriter) -> None:
        """The run may have read either content, so its result belongs to no one version."""
        with suppress(InputError):
            if changed := self._changed_inputs(has_begun=True):
                marked = dataclasses.replace(writer.folder.provenance(), has_unsteady_inputs=True)
                writer.write(
                    writer.folder.path / "origin.json", to_json(marked.to_json(), indent=2)
                )
                writer.add_notes(f"{changed[0]} changed while the run was under way")

    def _name_original_files(self, writer: RunWriter, ending: Ending) -> None:
        """Make the traceback at the end of the log name the user's files, and not their copies."""
        if (snapshot := self.request.origin.snapshot) is None:
            return
        ending["reason"] = ending.get("reason") and snapshot.with_original_paths(ending["reason"])
        with writer.folder.log_file.open("r+b") as log:
            start = log.seek(max(log.seek(0, os.SEEK_END) - TRACEBACK_BYTES, 0))
            tail = os.fsdecode(log.read())
            if (mended := snapshot.with_original_paths(tail)) != tail and not writer.is_lost:
                log.seek(start)
                log.write(os.fsencode(mended))
                log.truncate()

    def _lead(self, writer: RunWriter, work: Callable[["Attempt"], Ending]) -> None:
        started = time.monotonic()
        if isinstance(self.process_group, DistributedGroup):
            self.process_group.record_failure = lambda failure: _record_failure(writer, failure)
        try:
            self._spare_room = writer.scratch()
            self._spare_room.write_bytes(os.urandom(SPARE_BYTES))
            writer.update(state="running", reason=None, attempts=writer.status.attempts + 1)
            with (
                self._logging_to(writer.open_to_append(writer.folder.log_file)),
                watching_for_a_stall(self.request.config.stall_warning_seconds(), writer),
            ):
                ending = self._tracked(writer, work)
            if ending["state"] == "failed":
                self._name_original_files(writer, ending)
            self._mark_if_inputs_changed(writer)
            writer.update(**ending, seconds=writer.status.seconds + time.monotonic() - started)
        except OSError as error:
            if fault := disk_fault(error):
                raise RunError(fault) from None
            if not writer.is_lost:
                raise
            message = "another process has taken the run over; nothing more was written"
            raise RunError(message) from None

    def _tracked(self, writer: RunWriter, work: Callable[["Attempt"], Ending]) -> Ending:
        ending: Ending = {"state": "failed"}
        try:
            self.trackers.open(self.request.spec, writer)
            ending = self._work_or_explain(work)
        finally:
            changes = {"state": "lost"} if writer.is_lost else ending
            self.trackers.close(dataclasses.replace(writer.status, **changes))
        return ending

    @contextmanager
    def _logging_to(self, file: IO[str]) -> Iterator[None]:
        with (
            file,
            masking(file, self.request.config) as log,
            logging_to(file_handler(log), self.request.config.log.level),
            output_to(log) if self.request.is_quiet else nullcontext(),
        ):
            self.log = log
            faulthandler.register(DUMP_SIGNAL, file)
            try:
                yield
            finally:
                faulthandler.unregister(DUMP_SIGNAL)

    def _work_or_explain(self, work: Callable[["Attempt"], Ending]) -> Ending:
        try:
            ending = work(self)
        except Exception as error:
            return self._explain(error)
        if ending["state"] == "cancelled":
            stop = next(filter(None, self.process_group.all_gather(self.stop())), None)
            ending |= vars(stop) if stop else {}
        return ending

    def _explain(self, error: Exception) -> Ending:
        process_group, writer = self.process_group, self.writer
        if self._spare_room:
            with suppress(OSError):
                self._spare_room.unlink()
        if fault := disk_fault(error):
            error = RunError(fault)
        is_plain = isinstance(error, RunError | InputError)
        self.has_crashed = not is_plain
        reason = str(error) if is_plain else first_line(f"{type(error).__name__}: {error}")
        is_io_fault = isinstance(error, OSError) and error.errno in IO_FAULTS
        fault = reason if is_io_fault else self.machine_fault(error)
        kind: FailureKind = "machine" if fault else "program"
        kind = "divergence" if isinstance(error, Diverged) else kind
        reason = fault or reason
        report = reason if is_plain else f"{reason}\n{traceback.format_exc().rstrip()}"
        reason, report = masked(reason), masked(report)
        # Every rank sees a divergence at once. Anything else leaves the others waiting.
        is_alone = isinstance(process_group, DistributedGroup) and not isinstance(error, Diverged)
        if writer is None or not (is_alone or writer.is_lost):
            logger.error("%s", report, extra={"is_for_file": is_plain or writer is None})
        if isinstance(process_group, DistributedGroup) and is_alone:
            process_group.fail(report, kind)
        return {"state": "failed", "reason": reason, "failure_kind": kind}


def _record_failure(writer: RunWriter, failure: RankFailure) -> None:
    logger.error("%s", failure)
    writer.update(state="failed", reason=first_line(failure), failure_kind=failure.kind)
    writer.release()
