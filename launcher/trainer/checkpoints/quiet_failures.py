"""A run reports a failed save once. The libraries' tracebacks of it would bury that reason."""

import logging
import sys


def silence_repeats_of_save_errors() -> None:
    logging.getLogger("absl").addFilter(_is_news)
    show = sys.unraisablehook

    def show_others(report: "sys.UnraisableHookArgs") -> None:
        # Orbax closes its loop at the first write that fails, and TensorStore's others end later.
        if str(report.exc_value) != "Event loop is closed":
            show(report)

    sys.unraisablehook = show_others


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs an error that the save then raises anyway."""
    return "_SignalingThread.run() raised" not in str(record.msg)
