"""Runs that make no progress. A worker warns of its own stall, and the pool ends one that hangs."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.config.schema import Config
from launcher.experiment.run import Finding, RunWriter, describe

logger = logging.getLogger(__name__)

LOOKS_PER_LIMIT = 10


@contextmanager
def watching_for_a_stall(seconds: float, writer: RunWriter) -> Iterator[None]:
    def watch() -> None:
        progress, silent_looks = None, 0
        while silent_looks < LOOKS_PER_LIMIT:
            if is_over.wait(seconds / LOOKS_PER_LIMIT):
                return
            before, progress = progress, writer.folder.last_progress()
            silent_looks = silent_looks + 1 if progress == before else 0
        step, message = writer.status.steps_done, f"no progress in {seconds:g} seconds"
        finding = Finding(rule="stalled", action="warn", step=step, message=message)
        logger.warning("%s", describe(finding))
        writer.add_finding(finding)

    is_over = threading.Event()
    if math.isfinite(seconds):
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def describe_stall(config: Config) -> str:
    """The reason to record for a run that was ended because it hung."""
    limit, key = config.stall_limit()
    return f"it hung: no progress in {key}={limit:g}"
