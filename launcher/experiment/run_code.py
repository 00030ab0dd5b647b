"""Importing a run's own code into a process that may hold other versions of the same modules."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path

from launcher.config.targets import is_users_code, users_code_files
from launcher.experiment.fingerprints import Fingerprints
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin


@contextmanager
def importing_code_of(origin: Origin) -> Iterator[None]:
    """In this block the project's modules are imported afresh, from the snapshot if there is one.

    Afterwards the process has its own again. The folders stay on its path, for late imports.
    """
    folders = [*(origin.snapshot.python_path if origin.snapshot else ()), *origin.import_dirs]
    names = {each.stem for folder in folders for each in Path(folder).glob("[!.]*")}
    own = {
        name: module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in names - {"__main__"} and _is_users(module)
    }
    for name in own:
        del sys.modules[name]
    path = list(sys.path)
    # After the libraries, as in a worker, but before the project's live files.
    libraries = [each for each in path if not is_users_code(f"{Path(each).absolute()}/")]
    sys.path[:] = dict.fromkeys([*libraries, *folders, *path])
    invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = dict.fromkeys([*path, *origin.with_snapshot(None).import_dirs, *folders])
        if origin.snapshot:
            _forget_copies(origin)
        sys.modules.update(own)


def _is_users(module: object) -> bool:
    found = vars(module) if module else {}
    places = [found["__file__"]] if found.get("__file__") else list(found.get("__path__", ()))
    return any(is_users_code(str(place)) for place in places)


def _forget_copies(origin: Origin) -> None:
    """So that the user's own `import` finds the live file, and not the snapshot's."""
    copies = tuple(copy for _, copy in origin.snapshot.trees) if origin.snapshot else ()
    for name, module in list(sys.modules.items()):
        found = vars(module) if module else {}
        if str(found.get("__file__") or [*found.get("__path__", ()), ""][0]).startswith(copies):
            del sys.modules[name]


def edited_code(experiment: Experiment, origin: Origin) -> list[str]:
    """The modules that have been imported from the project, and are not as the run had them."""
    recorded = experiment.file_versions()[origin.version - 1]
    return Fingerprints().changes({file: recorded.get(file) for file in users_code_files()})
