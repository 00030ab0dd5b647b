"""Makes each Python of a local sweep run the snapshot, although it starts in the original folder.

Python imports this at start-up. It may be any Python from 3.8 on, with no launcher installed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder

VARIABLE = "LAUNCHER_SNAPSHOT"


class SnapshotPathHook:
    """Serves each folder of the import path from its copy, if it has one."""

    def __init__(self, trees: Sequence[Sequence[str]]) -> None:
        self.trees = trees  # each original folder, and its copy

    def __call__(self, entry: str) -> object:
        copy = self.copy_of(entry)
        if copy is None or not os.path.isdir(copy):
            raise ImportError("the snapshot has no such folder")
        return next(hook for hook in sys.path_hooks if "FileFinder" in repr(hook))(copy)

    def copy_of(self, path: str) -> str | None:
        path = os.path.abspath(path)
        for original, tree in self.trees:
            if os.path.commonpath([path, original]) == original:
                copy = os.path.normpath(os.path.join(tree, os.path.relpath(path, original)))
                is_linked = os.path.realpath(copy) == os.path.realpath(path)
                return copy if os.path.exists(copy) and not is_linked else None
        return None


def redirect_imports(trees: Sequence[Sequence[str]]) -> SnapshotPathHook:
    hook = SnapshotPathHook(trees)
    others = [each for each in sys.path_hooks if not hasattr(each, "trees")]
    sys.path_hooks[:] = [hook, *others]  # type: ignore[list-item]
    sys.path_importer_cache.clear()
    return hook


def _restart_with_copy(hook: SnapshotPathHook) -> None:
    """Python opens its main file itself, as when a shell script runs `python train.py`."""
    main = sys.argv[0] if getattr(sys, "argv", None) else ""
    if main.endswith(".py") and (copy := hook.copy_of(main)):
        with open("/proc/self/cmdline", "rb") as file:
            words = [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
        if words[-len(sys.argv) :] == sys.argv:
            os.execv(sys.executable, [*words[: -len(sys.argv)], copy, *sys.argv[1:]])


def _run_hidden_sitecustomize() -> None:
    """Debian, conda or the user may have one of their own, further down the path."""
    from importlib.util import module_from_spec

    others = [each for each in sys.path if each != os.path.dirname(__file__)]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if VARIABLE in os.environ:
        import json

        _restart_with_copy(redirect_imports(json.loads(os.environ[VARIABLE])))
    _run_hidden_sitecustomize()
