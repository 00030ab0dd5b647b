"""Ending a forked run without taking its libraries apart, which takes PyTorch half a second."""

import atexit
import ctypes
import dis
import gc
import inspect
import logging
import os
import sys
import threading
from typing import NoReturn

from launcher.apps.hydra_app.inside.forking import users_modules

NO_WORK = ("POP_TOP", "LOAD_CONST", "NOP")


def is_all_that_the_program_does() -> bool:
    """Whether each caller of `@hydra.main`'s function returns as soon as that does."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("launcher", "hydra", "runpy"):
            rest = (
                x.opname for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti
            )
            if not next(name for name in rest if name not in NO_WORK).startswith("RETURN_"):
                return False
    return True


def exit_quickly(status: object) -> NoReturn:
    """As Python does, it waits for threads, runs the exit handlers, and closes the user's files."""
    try:
        if not isinstance(status, int):
            print(status, file=sys.stderr)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        logging.shutdown()
        for name in users_modules():
            vars(sys.modules[name]).update(dict.fromkeys(_own_names(name)))
        gc.collect()
        sys.stdout.flush()
        sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)
    finally:
        os._exit(status if isinstance(status, int) else 1)


def _own_names(module: str) -> list[str]:
    """Its variables. Its functions, classes and imports stay, for the finalizers that use them."""
    return [
        name
        for name, value in vars(sys.modules[module]).items()
        if not (name.startswith("__") or inspect.ismodule(value) or inspect.isroutine(value))
        if not inspect.isclass(value)
    ]
