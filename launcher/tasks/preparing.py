"""Helpers for preparing data: invalid items, notes that last, and ragged arrays on disk."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from launcher.errors import refuse
from launcher.tasks.protocol import Workspace
from launcher.wording import counted

MAX_LISTED = 10


class InvalidItems:
    """The faulty items of a data set, each with its file and place."""

    def __init__(self, noun: str, skip_invalid: bool) -> None:
        self._noun, self._skip_invalid = noun, skip_invalid
        self._problems: list[str] = []

    def add(self, problem: str) -> None:
        self._problems.append(problem)

    def report(self) -> Iterator[str]:
        """Raise them all, or with `task.skip_invalid` yield a note on how many are left out."""
        if not (count := len(self._problems)):
            return
        tally = counted(count, f"faulty {self._noun}")
        if not self._skip_invalid:
            way_out = f"task: {tally} in all; task.skip_invalid=true goes on without"
            refuse([*self._problems[:MAX_LISTED], way_out])
        yield f"left out {tally}; the first: {self._problems[0]}"


def cached_with_notes(
    workspace: Workspace,
    name: str,
    files: Sequence[Path],
    settings: Any,
    build: Callable[[Path], Iterable[str]],
    label: str,
) -> Path:
    """`workspace.cached`, with the notes that `build` yields repeated for every later run."""

    def build_and_record(folder: Path) -> None:
        (folder / "notes.json").write_text(json.dumps(list(build(folder))))

    folder = workspace.cached(name, files, settings, build_and_record)
    for note in json.loads((folder / "notes.json").read_bytes()):
        workspace.note(f"{label} data: {note}")
    return folder


class Ragged:
    """Arrays of different lengths, end to end in a memory-mapped file."""

    def __init__(self, stem: Path) -> None:
        # A plain view slices much faster than np.memmap does.
        self._values = np.asarray(np.load(f"{stem}.npy", mmap_mode="r"))
        self._starts = np.load(f"{stem}-starts.npy")

    @staticmethod
    def write(stem: Path, arrays: Sequence[np.ndarray]) -> None:
        np.save(f"{stem}.npy", np.concatenate(arrays) if arrays else np.empty(0))
        np.save(f"{stem}-starts.npy", np.cumsum([0, *map(len, arrays)]))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self._values[self._starts[index] : self._starts[index + 1]]
