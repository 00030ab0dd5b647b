"""Serving from the plugin's own process, which has imported the app and reached its function."""

import atexit
import os
import random
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from hydra._internal.utils import run_and_report

from launcher.apps.hydra_app.inside import forking
from launcher.apps.hydra_app.inside.composing import PointComposer
from launcher.apps.hydra_app.inside.ending import exit_quickly
from launcher.apps.hydra_app.inside.job import run_frozen
from launcher.apps.hydra_app.inside.messages import MARKER, listen
from launcher.apps.hydra_app.inside.server import Server


def fork_server(
    composer: PointComposer, function: Any, address: str, flags: Sequence[str] | None
) -> None:
    """Leave a copy of this process to serve. `flags` is None if no command can start the app."""
    obstacle, generator = forking.obstacle_in_process(), random.getstate()
    with listen(address) as listener:
        if parent := forking.fork():
            os.waitpid(parent, 0)
            return
        status: Any = 1
        try:
            if forking.fork():  # so that nobody has to wait for the server
                os._exit(0)
            random.setstate(generator)
            _detach()
            sys.argv[1:] = [*(flags or ()), MARKER]
            overrides = Server(composer, listener, obstacle, flags is None).serve()
            run_and_report(lambda: run_frozen(composer, overrides, function))
            status = 0
        except SystemExit as request:
            status = request.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            exit_quickly(status)  # it must not return into the sweeper


def _detach() -> None:
    """Away from the terminal, and from what the plugin's process is to do at its own end."""
    os.setpgid(0, 0)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
    sys.stdout, sys.stderr = (open(n, "w", buffering=1, closefd=False) for n in (1, 2))  # noqa: SIM115
    atexit._clear()
