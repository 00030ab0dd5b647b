"""A run's saved tensors on disk: a safetensors file for each step, and an index of those.

A step's file is complete before its line is in the index, so a reader needs no lock.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.lease import wait_for_lease
from launcher.trainer.debug.collections import Mode

FORMAT_VERSION = 1
DESCRIPTION, INDEX, LEASE = "tensors.json", "index.jsonl", ".lease"
REDUCTIONS_KEY = "reductions"


@dataclass(frozen=True)
class SavedStep:
    mode: Mode
    step: int
    global_step: int  # it counts the steps of all modes

    @property
    def file_name(self) -> str:
        return f"steps/{self.mode.lower()}-{self.step:09d}.safetensors"


@dataclass(frozen=True)
class Entry:
    """What is saved of one tensor at one step."""

    name: str
    worker: str
    shape: tuple[int, ...]
    collections: Sequence[str]
    reductions: Mapping[str, float] = field(default_factory=dict)
    value: np.ndarray | None = None


def value_key(worker: str, name: str) -> str:
    return f"{worker}/{name}"


def read_index(folder: Path) -> Iterator[tuple[SavedStep | None, int]]:
    """The step of each whole line of the index, or None if it is damaged, and the line's size."""
    if (folder / INDEX).exists():
        *lines, _unfinished = (folder / INDEX).read_bytes().split(b"\n")
        for line in lines:
            try:
                yield SavedStep(**json.loads(line)), len(line) + 1
            except (ValueError, TypeError):
                yield None, len(line) + 1


class StoreWriter:
    """Appends to a store, under a lease of its own: it may be on another disk than the run."""

    def __init__(self, folder: Path, first_global_step: int, lease_seconds: float) -> None:
        """Drops the steps that are about to be done again."""
        (folder / "steps").mkdir(parents=True, exist_ok=True)
        if (folder / DESCRIPTION).exists():
            read_versioned(folder / DESCRIPTION, FORMAT_VERSION)
        self._folder, self._lease = folder, wait_for_lease(folder / LEASE, lease_seconds)
        self._lease.write(folder / DESCRIPTION, to_json({"format_version": FORMAT_VERSION}))
        kept, size = set(), 0
        for saved, length in read_index(folder):
            if saved and saved.global_step >= first_global_step:
                break
            size += length
            kept.add(saved and folder / saved.file_name)
        self._index = self._lease.open_to_append(folder / INDEX, size)
        for file in set(folder.glob("steps/*.safetensors")) - kept:
            self._lease.remove(file)

    def add(self, saved: SavedStep, entries: Sequence[Entry]) -> None:
        arrays = {
            value_key(entry.worker, entry.name): np.asarray(entry.value, order="C")
            for entry in entries
            if entry.value is not None
        }
        # One vector holds them all, in the order of the table.
        numbers = [number for entry in entries for number in entry.reductions.values()]
        arrays[REDUCTIONS_KEY] = np.array(numbers, np.float64)
        table = [[e.name, e.worker, e.shape, e.collections, [*e.reductions]] for e in entries]
        content = safetensors.numpy.save(arrays, {"tensors": json.dumps(table)})
        self._lease.write(self._folder / saved.file_name, content)
        self._index.write(to_json(vars(saved)))

    def close(self) -> None:
        self._index.close()
        self._lease.release()
