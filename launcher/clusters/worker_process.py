"""A worker on this machine, seen from the launcher."""

import signal
import subprocess
import sys
from multiprocessing import Pipe

from launcher.clusters.requests import Reply, Request
from launcher.clusters.shares import Share
from launcher.clusters.signals import STOP_SIGNALS


class WorkerProcess:
    """JAX fixes its devices once per process, and may crash it, so training is never in ours."""

    def __init__(self, share: Share) -> None:
        self._connection, theirs = Pipe()
        # -P keeps the working directory from hiding a library behind a file of the user's.
        command = [sys.executable, "-P", "-m", "launcher.training.local_main", str(theirs.fileno())]
        # Signals stay blocked until the worker can take them, so an early Ctrl-C dumps no trace.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with share.for_children() as environment:
                self._process = subprocess.Popen(
                    command, pass_fds=[theirs.fileno()], env=environment
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def ask(self, request: Request) -> Reply:
        try:
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, OSError):
            return Reply(death=describe_exit("the worker", self._process.wait()))

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        self._process.kill()


def describe_exit(subject: str, code: int) -> str:
    if code >= 0:
        return f"{subject} exited with status {code}"
    hint = ", which often means that memory ran out" if -code == signal.SIGKILL else ""
    return f"{subject} was killed by {signal.Signals(-code).name}{hint}"
