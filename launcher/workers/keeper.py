"""A small process that ends everything a worker or a script has started, however its parent ends.

The processes are recognised by a mark: a random number, held as their limit on file locks. Linux
has not enforced that limit since 2.4, and a child inherits it, so unlike a process group, a parent
or an environment variable it survives `setsid`, a double fork and `env -i`.

This file is also the keeper's main program, and so imports only the standard library.
"""

import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

RLIMIT_LOCKS = 10  # the resource module has no name for it
POLL_SECONDS = 0.1
LEASE_POLL_SECONDS = 1.0
# A killed process stays for as long as it is inside a driver or a file system.
MAX_DYING_SECONDS = 10.0


def new_mark() -> int:
    return 2**62 + int.from_bytes(os.urandom(7))


def marked_processes(mark: int) -> list[int]:
    """Those that have not ended yet."""
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208
        with suppress(OSError):  # it has ended, or is another user's
            if resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark and not _has_ended(pid):
                found.append(pid)
    return found


def signal_marked(mark: int, number: int) -> list[int]:
    found = marked_processes(mark)
    for pid in found:
        with suppress(OSError):
            os.kill(pid, number)
    return found


def kill_marked(mark: int) -> list[int]:
    """Kill them and wait until they are gone. Return any that would not go."""
    deadline = time.monotonic() + MAX_DYING_SECONDS
    # One look can miss a process that forks and exits at that moment, so two must find nothing.
    while left := signal_marked(mark, signal.SIGKILL) or signal_marked(mark, signal.SIGKILL):
        if time.monotonic() > deadline:
            return left
        time.sleep(0.01)
    return []


class Keeper:
    """Starts the keeper. It kills the marked processes when this process ends, or at `close`.

    Given a lease, it also covers a pause of this process: after half the lease's timeout without a
    `keep_alive` it freezes them, so that none is writing when a takeover becomes possible. It lets
    them go on at the next `keep_alive`, and kills them if the lease's token file goes first.
    """

    def __init__(
        self, mark: int, lease: tuple[Path, float] | None = None, hold_open: Sequence[int] = ()
    ) -> None:
        """The descriptors in `hold_open` stay open until the marked processes are gone."""
        self.mark = mark
        arguments = map(str, [mark, os.getpid(), *(lease or ())])
        # No object owns our end, so a Keeper that is dropped still lasts as long as this process.
        theirs, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        # It inherits the blocked signals. A scheduler sends its own to every process of a job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with _marking(resource.getrlimit(RLIMIT_LOCKS)[1]):  # no other keeper is to kill it
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", __file__, *arguments],
                    stdin=theirs,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=hold_open,
                    process_group=0,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)

    @property
    def process_group(self) -> int:
        return self._process.pid

    def start(
        self, command: Sequence[str], env: dict[str, str], log: int, folder: str | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a marked process. In the keeper's process group, it is spared the user's Ctrl-C."""
        with _marking(self.mark):
            return subprocess.Popen(
                command,
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self.process_group,
            )

    def keep_alive(self) -> None:
        with suppress(BrokenPipeError, BlockingIOError):
            os.write(self._pipe, b".")

    def close(self) -> None:
        kill_marked(self.mark)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._pipe)


def keep_this_process(hold_open: Sequence[int] = ()) -> None:
    """All that this process starts from now on ends with it."""
    set_mark(Keeper(new_mark(), hold_open=hold_open).mark)


def set_mark(mark: int) -> None:
    with suppress(ValueError):  # under a site's hard limit, only the process group is left
        resource.setrlimit(RLIMIT_LOCKS, (mark, resource.getrlimit(RLIMIT_LOCKS)[1]))


@contextmanager
def _marking(mark: int) -> Iterator[None]:
    own = resource.getrlimit(RLIMIT_LOCKS)[0]
    set_mark(mark)
    try:
        yield
    finally:
        set_mark(own)


def _has_ended(pid: int) -> bool:
    """A zombie has, once its last thread is gone."""
    state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    return state in b"ZX" and len(list(Path(f"/proc/{pid}/task").iterdir())) <= 1


def _watch(mark: int, parent: int, token: str = "", lease_seconds: str = "inf") -> None:
    """Return when the marked processes are to be killed."""
    heard, next_look, is_frozen = time.monotonic(), 0.0, False
    # The pipe alone would not do: a child that the parent has forked holds it open.
    while os.getppid() == parent:
        if select.select([0], [], [], POLL_SECONDS)[0]:
            if not os.read(0, 2**16):
                return
            if is_frozen:
                signal_marked(mark, signal.SIGCONT)
            heard, is_frozen = time.monotonic(), False
        elif (now := time.monotonic()) > max(heard + float(lease_seconds) / 2, next_look):
            signal_marked(mark, signal.SIGSTOP)
            signal_marked(mark, signal.SIGSTOP)  # for one that was forked meanwhile
            is_frozen, next_look = True, now + LEASE_POLL_SECONDS
            if _is_gone(Path(token)):
                return


def _is_gone(token: Path) -> bool:
    try:
        return token not in token.parent.iterdir()  # a listing, which no mount has cached
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


if __name__ == "__main__":
    try:
        _watch(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
    finally:
        kill_marked(int(sys.argv[1]))
        os.killpg(0, signal.SIGKILL)
