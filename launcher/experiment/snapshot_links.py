"""Links from a snapshot to what it leaves out, so that relative paths still lead to the data."""

import glob
import os
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from launcher.experiment.project_files import SECRETS


def named_paths(words: Iterable[str], here: Path) -> Iterator[tuple[str, Path]]:
    """What exists of the relative paths and globs among a command's words."""
    for word in sorted(words):
        if word and not word.startswith(("/", "~")):
            is_literal = os.path.exists(here / word)  # noqa: PTH110
            found = [word] if is_literal else glob.glob(word, root_dir=here, recursive=True)  # noqa: PTH207
            paths = (Path(os.path.normpath(here / each)) for each in found)
            yield from ((word, path) for path in paths if is_literal or _is_data(path))


def links_to(named: Iterable[Path], files: Set[Path], here: Path) -> set[Path]:
    """The fewest links that make each named path whole, beside the copied `files`."""
    folders = {here, *here.parents, *(folder for file in files for folder in file.parents)}

    def left_out_of(path: Path) -> Iterator[Path]:
        if path not in folders:
            # A virtual environment's Python works only inside its whole folder.
            yield next(each for each in (path, *path.parents) if each.parent in folders)
        elif not here.is_relative_to(path):  # "." would lead back into the experiment
            for entry in filter(_is_data, path.iterdir()):
                yield from left_out_of(entry)

    return {link for path in named for link in left_out_of(path)} - files


def _is_data(path: Path) -> bool:
    return not any(map(path.match, (".*", "__pycache__", *SECRETS)))
