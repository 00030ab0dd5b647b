"""Finding the experiments under a folder, and reading one that may be damaged."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import InputError
from launcher.experiment.folder import RECORD, SET_ASIDE, Experiment
from launcher.wording import first_line

# An experiment's other folders may be experiments, as with the names `a` and `a/b`.
OWN_FOLDERS = ("runs", "code", "jobs", "conf", SET_ASIDE)
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def experiments_under(folder: Path) -> Iterator[Experiment]:
    """By name. Links are followed, and hidden folders and Python environments left out."""
    seen = set()
    for top, folders, files in os.walk(folder.absolute(), followlinks=True):
        is_repeated = (real := os.path.realpath(top)) in seen
        seen.add(real)
        if is_repeated or any(mark in files or mark in folders for mark in ENVIRONMENT_MARKS):
            folders.clear()
            continue
        # Other programs write files of this name too, and an experiment may have lost its own.
        is_ours = ".lease" in folders and (RECORD in files or "runs" in folders)
        if is_ours or (RECORD in files and "runs" in folders):
            yield Experiment(Path(top))
            folders[:] = [name for name in folders if name not in OWN_FOLDERS]
        folders[:] = sorted(name for name in folders if not name.startswith("."))


@contextmanager
def reading(experiment: Experiment) -> Iterator[None]:
    """Whatever is wrong with an experiment's files becomes an `InputError` that names it."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{experiment.path}: is damaged ({reason}); restore it") from error
