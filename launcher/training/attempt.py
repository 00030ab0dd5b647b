"""One attempt at a run: from taking its folder to writing down how it ended."""

import logging
import time
import traceback
from collections.abc import Callable
from typing import Any

from launcher.errors import Diverged, InputError, RunError
from launcher.experiment.run import RunFolder, RunWriter
from launcher.peers import MpiPeers, Peers
from launcher.training import dry_runs
from launcher.training.display import file_handler, logging_to
from launcher.training.training import Training
from launcher.training.workload import Workload

logger = logging.getLogger(__name__)

# Gives the reason once the run has been asked to stop.
StopRequest = Callable[[], str | None]


def run_attempt(
    folder: RunFolder, workload: Workload, peers: Peers, stop_request: StopRequest
) -> None:
    """Raises a `RunError` only if another process took the run over. Else status.json tells."""
    config = workload.plan.config
    if not peers.is_leader:
        with (
            folder.rank_log_file(peers.rank).open("a", encoding="utf-8") as own_log,
            logging_to(file_handler(own_log), config.log.level),
        ):
            _work_or_explain(workload, peers, None, stop_request)
        return

    started = time.monotonic()
    with folder.take(config.cluster.lease_seconds) as writer:
        if isinstance(peers, MpiPeers):
            peers.record_failure = lambda report: _record_failure(writer, report)
        try:
            writer.update(state="running", reason=None, attempts=writer.status.attempts + 1)
            with (
                writer.open_to_append(folder.log_file) as log,
                logging_to(file_handler(log), config.log.level),
            ):
                ending = _work_or_explain(workload, peers, writer, stop_request)
            writer.update(**ending, seconds=writer.status.seconds + time.monotonic() - started)
        except OSError:
            if not writer.is_lost:
                raise
            message = "another process has taken the run over; nothing more was written"
            raise RunError(message) from None


def _work(
    workload: Workload, peers: Peers, writer: RunWriter | None, stop_request: StopRequest
) -> dict[str, Any]:
    """Return the changes to the status."""

    def is_asked_to_stop() -> bool:
        return peers.any(stop_request() is not None or (writer is not None and writer.is_lost))

    infeed = workload.plan.config.infeed
    if infeed.skip_enqueue:
        return dry_runs.compile_only(workload)
    if infeed.benchmark_only:
        return dry_runs.measure_input(workload, is_asked_to_stop)
    ending = Training(workload, peers, writer, is_asked_to_stop).run()
    if ending["state"] == "cancelled":
        ending["reason"] = next(filter(None, peers.all_gather(stop_request())), None)
    return ending


def _work_or_explain(
    workload: Workload, peers: Peers, writer: RunWriter | None, stop_request: StopRequest
) -> dict[str, Any]:
    try:
        return _work(workload, peers, writer, stop_request)
    except Exception as error:
        is_plain = isinstance(error, RunError | InputError)
        reason = str(error) if is_plain else f"{type(error).__name__}: {error}".partition("\n")[0]
        if "Gloo" in reason:
            reason = f"it lost another rank, which has probably died ({reason})"
        report = reason if is_plain else f"{reason}\n{traceback.format_exc().rstrip()}"
        # Every rank sees a divergence at once. Anything else leaves the others waiting.
        is_alone = isinstance(peers, MpiPeers) and not isinstance(error, Diverged)
        if writer is None or not (is_alone or writer.is_lost):
            logger.error("%s", report, extra={"is_for_file": is_plain or writer is None})
        if isinstance(peers, MpiPeers) and is_alone:
            peers.fail(report)
        return {"state": "failed", "reason": reason}


def _record_failure(writer: RunWriter, report: str) -> None:
    logger.error("%s", report)
    writer.update(state="failed", reason=report.partition("\n")[0])
    writer.release()
