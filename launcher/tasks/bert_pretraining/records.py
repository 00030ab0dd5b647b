"""Graphcore's binary pretraining records.

A record has its masked tokens first, with their positions. They go back to their places here, which
changes no result and lets one model serve text and records alike.
"""

import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.errors import InputError
from launcher.tasks.protocol import Example
from launcher.wording import counted

# Part of the cache key. Raise it when the checks change.
FORMAT_VERSION = 1

UNKNOWN = 100  # [UNK] in Google's vocabularies
NO_PAIR_LABEL = 2
RECORDS_PER_CHECK = 1 << 14


@dataclass(frozen=True)
class RecordFormat:
    length: int
    slots: int
    vocab_size: int

    @functools.cached_property
    def dtype(self) -> np.dtype:
        by_token = [(name, "<u4", self.length) for name in ("tokens", "positions", "segments")]
        ends = [("mask_count", "<u4"), ("end", "<u4")]
        return np.dtype([*by_token, *ends, ("labels", "<u4", (self.slots,)), ("is_random", "<u4")])

    @property
    def _advice(self) -> str:
        return (
            f"see that the file is whole, and was made with task.sequence_length={self.length} and "
            f"task.mask_tokens={self.slots}"
        )

    def count(self, file: Path) -> int:
        records, rest = divmod(file.stat().st_size, self.dtype.itemsize)
        if rest:
            raise InputError(
                f"{file}, record {records + 1}: ends after {rest:,} of its {self.dtype.itemsize:,} "
                f"bytes; {self._advice}"
            )
        return records

    def read(self, file: Path, first: int, count: int) -> np.ndarray:
        return np.fromfile(file, self.dtype, count, offset=first * self.dtype.itemsize)

    def check(self, files: Sequence[Path], duplication: int) -> Iterator[str]:
        """Refuses the first bad record, or gives notes on what will not be used."""
        tokens = labels = 0
        for file in files:
            for first in range(0, self.count(file), RECORDS_PER_CHECK):
                records = self.read(file, first, RECORDS_PER_CHECK)
                self._refuse_bad(records, file, first)
                tokens += int(np.sum(records["tokens"] >= self.vocab_size))
                labels += int(np.sum(records["labels"] >= self.vocab_size))
        if tokens:
            yield f"[UNK] stands for {counted(tokens, 'token')} beyond task.model.vocab_size"
        if labels:
            yield f"left out {counted(labels, 'label')} beyond task.model.vocab_size"
        if spare := sum(self.count(file) % duplication for file in files):
            yield f"left out {counted(spare, 'record')} past the shares of task.duplication_factor"

    def _refuse_bad(self, records: np.ndarray, file: Path, first: int) -> None:
        is_used = self._is_used(records["mask_count"][:, None], records["end"][:, None])
        in_order = np.sort(np.where(is_used, records["positions"], self.length), axis=1)
        places = np.arange(self.length)
        is_token = places < is_used.sum(axis=1, keepdims=True)
        faults = {
            "its count of masked tokens is too large": records["mask_count"] > self.slots,
            "its end is out of range": (records["end"] > self.length)
            | (records["end"] < self.slots),
            "its next-sentence label is not 0, 1 or 2": records["is_random"] > NO_PAIR_LABEL,
            "a segment is not 0 or 1": (records["segments"] > 1).any(axis=1),
            "its positions do not count up from 0": ((in_order != places) & is_token).any(axis=1),
        }
        if (is_bad := np.any(list(faults.values()), axis=0)).any():
            index = int(is_bad.argmax())
            fault = next(words for words, found in faults.items() if found[index])
            raise InputError(f"{file}, record {first + index + 1}: {fault}; {self._advice}")

    def _is_used(self, mask_count: np.ndarray, end: np.ndarray) -> np.ndarray:
        slots = np.arange(self.length)
        return ((slots < mask_count) | (slots >= self.slots)) & (slots < end)

    def example(self, record: np.void) -> Example:
        is_used = self._is_used(record["mask_count"], record["end"])
        places, ids = record["positions"][is_used], record["tokens"][is_used]
        tokens, segments = np.zeros((2, self.length), np.int32)
        tokens[places] = np.where(ids < self.vocab_size, ids, min(UNKNOWN, self.vocab_size - 1))
        segments[places] = record["segments"][is_used]

        given = record["labels"][: record["mask_count"]]
        (kept,) = np.nonzero((given > 0) & (given < self.vocab_size))
        positions, labels = np.zeros((2, self.slots), np.int32)
        positions[: len(kept)], labels[: len(kept)] = record["positions"][kept], given[kept]
        return {
            "tokens": tokens,
            "segments": segments,
            "length": np.int32(len(places)),
            "masked_positions": positions,
            "masked_labels": labels,
            "masked_count": np.int32(len(kept)),
            "is_random_next": np.int32(record["is_random"]),
        }


class Records:
    """The examples in record files.

    Each file holds several copies of the same text, each masked anew. An epoch reads one copy.
    """

    def __init__(
        self, files: Sequence[Path], format: RecordFormat, duplication: int, epochs_in_memory: int
    ) -> None:
        self._files, self._format, self._duplication = files, format, duplication
        self._sizes = [format.count(file) // duplication for file in files]
        self._starts = np.cumsum([0, *self._sizes])
        self._is_cached, self._lock = epochs_in_memory > 0, threading.Lock()
        self._in_memory = functools.lru_cache(epochs_in_memory)(self._read_copy)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Example:
        return self.example(0, index)

    def for_epoch(self, epoch: int) -> "EpochRecords":
        return EpochRecords(self, epoch % self._duplication)

    def example(self, copy: int, index: int) -> Example:
        number = int(np.searchsorted(self._starts, index, "right")) - 1
        place = index - int(self._starts[number])
        if self._is_cached:
            with self._lock:  # or each thread would read its own copy
                return self._format.example(self._in_memory(copy)[number][place])
        first = copy * self._sizes[number] + place
        return self._format.example(self._format.read(self._files[number], first, 1)[0])

    def _read_copy(self, copy: int) -> list[np.ndarray]:
        sized = zip(self._files, self._sizes, strict=True)
        return [self._format.read(file, copy * size, size) for file, size in sized]


@dataclass(frozen=True)
class EpochRecords:
    """The copy of the records that one epoch reads."""

    records: Records
    copy: int

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        return self.records.example(self.copy, index)
