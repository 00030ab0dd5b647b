"""The driver's process, seen from the launcher."""

import functools
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config.values import format_value
from launcher.errors import InputError, RunError, describe_exit
from launcher.trainer.runners.ipu.popart_driver.wire import receive, send

# The launcher's own package is not for that Python, so the driver is found beside it.
BOOTSTRAP = (
    "import runpy, sys; sys.path.append(sys.argv[1]); "
    "runpy.run_module('popart_driver', run_name='__main__')"
)
WAY_OUT = (
    "source the Poplar SDK's enable script and name its Python in hardware.python, or run the "
    "plan on the CPU with hardware.simulate=true"
)
SHOWN_LINES = 20
EXIT_SECONDS = 10


class OutOfMemory(RunError):
    """The compiler has found that a graph does not fit."""


class Driver:
    """The process that runs PopART. It works in `folder`, and its output goes to `log`."""

    def __init__(self, python: Sequence[str] | None, folder: Path, log: Path) -> None:
        if python is None:
            raise InputError(f"hardware.python=null: an IPU needs Graphcore's PopART; {WAY_OUT}")
        self._log = log
        subject = f"hardware.python={format_value(python if python[1:] else python[0])}"
        ours, theirs = socket.socketpair()
        command = [*python, "-c", BOOTSTRAP, str(Path(__file__).parent), str(theirs.fileno())]
        with ours, theirs, log.open("ab") as output:
            try:
                # In a session of its own it misses Ctrl-C, and can still hand the weights out.
                self._process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=os.environ | {"PYTHONUNBUFFERED": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                raise InputError(f"{subject}: {error.strerror}; {WAY_OUT}") from None
            self._stream = ours.makefile("rwb")
        try:
            receive(self._stream)
        except (EOFError, OSError):
            self.close()
            last_line = "".join(self._last_lines()[-1:]) or "it printed nothing"
            raise InputError(f"{subject}: cannot run PopART ({last_line}); {WAY_OUT}") from None

    def ask(
        self, request: str, arrays: Mapping[str, np.ndarray] = {}, /, **fields: Any
    ) -> dict[str, np.ndarray]:
        try:
            send(self._stream, {"request": request, **fields}, arrays)
            answer, results = receive(self._stream)
        except (EOFError, OSError):
            self.close()
            ending = describe_exit("the IPU driver", self._process.returncode)
            raise RunError("\n  ".join([ending, *self._last_lines()])) from None
        if answer:
            error_class = OutOfMemory if answer["is_memory"] else RunError
            raise error_class(f"PopART: {answer['error'].strip()}")
        return results

    def close(self) -> None:
        """End the process, which detaches from the device when its socket closes."""
        with suppress(OSError):
            self._stream.close()
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _last_lines(self) -> list[str]:
        return self._log.read_text(errors="replace").strip().splitlines()[-SHOWN_LINES:]


@functools.cache
def require_sdk(python: tuple[str, ...] | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Driver(python, Path(folder), Path(folder, "log")).close()
