"""The launcher's side of an app that waits at `@hydra.main`: starting it, and asking it."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Self

from launcher.apps.hydra_app.inside.messages import (
    MARKER,
    RUN_VARIABLE,
    SERVE_VARIABLE,
    Fork,
    Refusal,
    connect,
    new_address,
)
from launcher.config.app_command import PYTHON, program_index
from launcher.config.secrets import masked, revealed
from launcher.distribution import FULL, SKINNY
from launcher.errors import InputError, describe_exit
from launcher.experiment.origin import Origin
from launcher.workers.keeper import Keeper, new_mark

POLL_SECONDS = 0.01
SHOWN_LINES = 60
# These start a program's ranks, and are no use for composing its config.
RANK_STARTERS = re.compile(r"(.*/)?(torchrun|accelerate|deepspeed)|torch\.distributed\.\w+")


class AppServer:
    """A running app. It ends when this process does, or at `close`."""

    def __init__(self, address: str, connection: Connection, stop: Callable[[], None]) -> None:
        self.address, self._connection, self._stop = address, connection, stop
        self._asked_ahead: object = None

    @classmethod
    def start(
        cls,
        origin: Origin,
        variables: Mapping[str, str] = {},
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Self:
        """Start the origin's app, and wait until it has imported all that it needs."""
        command = _without_rank_starter(command_in(origin))
        address, started_at, keeper = new_address(), time.time(), Keeper(new_mark())
        environment = {**os.environ, **origin.environment, **variables, "PYTHONUNBUFFERED": "1"}
        environment.pop(RUN_VARIABLE, None)
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            own = environment | {SERVE_VARIABLE: address}
            process = keeper.start([*command, MARKER], own, output.fileno(), origin.start_dir)
            meanwhile()
            while process.poll() is None:
                with suppress(ConnectionRefusedError):
                    return cls.greet(address, started_at, environment, keeper.close)
                time.sleep(POLL_SECONDS)
            keeper.close()
            output.seek(0)
            problem = _why_it_ended(origin.app_command, process.returncode, output.read())
        raise InputError(
            origin.snapshot.with_original_paths(problem) if origin.snapshot else problem
        )

    @classmethod
    def greet(
        cls,
        address: str,
        started_at: float,
        environment: Mapping[str, str],
        stop: Callable[[], None],
    ) -> Self:
        """Become the owner of an app that was started at this time, with these variables."""
        connection = connect(address)
        connection.send((started_at, dict(environment)))
        return cls(address, connection, stop)

    def ask(self, request: object, expected: object = None) -> Any:
        """The app works on the `expected` request while the caller deals with this answer."""
        try:
            if self._asked_ahead != request:
                if self._asked_ahead is not None:
                    self._connection.recv()
                self._connection.send(request)
            answer, self._asked_ahead = self._connection.recv(), expected
            if expected is not None:
                self._connection.send(expected)
        except (EOFError, OSError):
            raise InputError(
                "the app has ended while its config was checked; see whether importing one of its "
                "_target_s crashes or exits"
            ) from None
        if isinstance(answer, InputError):
            raise InputError(*map(masked, answer.problems))
        return answer

    def close(self) -> None:
        self._connection.close()
        self._stop()


class ForkedRun:
    """A run's process. It is the app's child, so the app passes on its exit status."""

    def __init__(self, pid: int, connection: Connection) -> None:
        self.pid, self._connection = pid, connection
        self._status: int | None = None

    def poll(self, timeout: float | None = 0) -> int | None:
        if self._status is None and self._connection.poll(timeout):
            with self._connection:
                try:
                    self._status = self._connection.recv()
                except (EOFError, OSError):  # the app was killed, and the keeper ends this run
                    self._status = -signal.SIGKILL
        return self._status

    def wait(self, timeout: float | None = None) -> int:
        if (status := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired("the app", timeout or 0)
        return status

    def terminate(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)


def fork_run(address: str, request: Fork, log: int) -> ForkedRun | Refusal:
    try:
        connection = connect(address)
        connection.send(request)
        send_handle(connection, log, 0)
        answer = connection.recv()
    except (EOFError, OSError):
        return Refusal("the process that had imported it has ended", is_final=False)
    if isinstance(answer, Refusal):
        connection.close()
        return answer
    return ForkedRun(answer, connection)


def command_in(origin: Origin) -> list[str]:
    """The words that start the app from this origin's code."""
    return [*map(origin.in_command, revealed(list(origin.app_command), "task.command"))]


def has_rank_starter(command: Sequence[str]) -> bool:
    return any(map(RANK_STARTERS.fullmatch, command[: program_index(command)]))


def _without_rank_starter(command: list[str]) -> list[str]:
    """`torchrun --nproc-per-node=8 train.py` becomes `python train.py`, with torchrun's Python."""
    if not has_rank_starter(command):
        return command
    index = program_index(command)
    starter = next(n for n, word in enumerate(command) if RANK_STARTERS.fullmatch(word))
    if any(map(PYTHON.fullmatch, command[:starter])):
        python = command[: starter - 1]
    else:
        found = shutil.which(command[starter])
        python = [*command[:starter], str(Path(found).with_name("python3")) if found else "python3"]
    return [*python, *["-m"] * (command[index - 1] in ("-m", "--module")), *command[index:]]


def _why_it_ended(command: Sequence[str], status: int, output: str) -> str:
    if f"'{MARKER.replace('=', '/')}'" in output:  # Hydra has found no such option
        return (
            f"{command[0]}: its environment lacks the launcher, which has to read the app's "
            f"config there; install {SKINNY} or {FULL} into it"
        )
    ending = describe_exit(shlex.join(command), status)
    advice = "mend this:" if status else "call that function, and pass it the arguments"
    lines = masked(output).splitlines()[-SHOWN_LINES:]
    return "\n    ".join(
        [f"{ending} before its @hydra.main function was reached; {advice}", *lines]
    )
