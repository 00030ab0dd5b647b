"""The signals that ask a run to save and stop."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Makes a hung worker write its threads' stacks to the run's log. The usual SIGQUIT must stay
# deadly: it is how MPICH's gforker ends ranks that wait for a dead one.
DUMP_SIGNAL = signal.SIGVTALRM
# A scheduler's notice that a job's time is nearly up. It may reach every process of the job, so
# workers and scripts ignore it, and the job tells its worker with PAUSE_SIGNAL.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
PAUSE_SIGNAL = signal.SIGXCPU


def handle_stop_signals(handler: Callable[[int], None]) -> dict[int, Any]:
    """Return the handlers that were in place."""

    def receive(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGHUP:
            _let_go_of_the_terminal()
        handler(number)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [n for n in STOP_SIGNALS if not (n == signal.SIGHUP and is_under_nohup)]
    previous: dict[int, Any] = {number: signal.signal(number, receive) for number in numbers}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return previous


@contextmanager
def handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    previous = handle_stop_signals(handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _let_go_of_the_terminal() -> None:
    # Printing to one that has closed would fail the run before it could save.
    for descriptor in (1, 2):
        if os.fstat(descriptor).st_rdev:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
