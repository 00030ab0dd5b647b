"""Packed examples, tokenised once and kept on disk or tokenised as they are read, and mixed."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from launcher.errors import InputError
from launcher.tasks.causal_lm.documents import Document, Reader
from launcher.tasks.causal_lm.packing import Packer, Row, example_of
from launcher.tasks.protocol import Example

logger = logging.getLogger(__name__)

# Part of the cache key. Raise it when the files, or the way text is cut, change.
FORMAT_VERSION = 2
TOKEN, OFFSET = np.dtype("<i4"), np.dtype("<i8")
GOLDEN_RATIO = 0.6180339887

NumberedFiles = Sequence[tuple[int, Any]]  # each with its number among all training files


def write_rows(folder: Path, documents: Iterable[Document], packer: Packer) -> None:
    """Three flat files: the tokens, where each window ends in those, and where each row ends."""
    tokens = windows = 0
    with (
        (folder / "tokens").open("wb") as tokens_file,
        (folder / "windows").open("wb") as windows_file,
        (folder / "rows").open("wb") as rows_file,
    ):
        for file in (windows_file, rows_file):
            file.write(np.zeros(1, OFFSET).tobytes())
        for row in itertools.chain.from_iterable(map(packer.rows, packer.blocks(documents))):
            ends = tokens + np.cumsum([*map(len, row)])
            tokens, windows = ends[-1], windows + len(row)
            tokens_file.write(np.concatenate(row).astype(TOKEN).tobytes())
            windows_file.write(ends.astype(OFFSET).tobytes())
            rows_file.write(np.array(windows, OFFSET).tobytes())


class StoredRows:
    def __init__(self, folder: Path, length: int) -> None:
        self._length = length
        # A plain view slices much faster than np.memmap does.
        self._rows, self._windows = (
            np.asarray(np.memmap(folder / x, OFFSET, "r")) for x in ("rows", "windows")
        )
        self._tokens = np.asarray(np.memmap(folder / "tokens", TOKEN, "r")) if len(self) else None

    def __len__(self) -> int:
        return len(self._rows) - 1

    def __getitem__(self, index: int) -> Example:
        return example_of(self.row(index), self._length)

    def row(self, index: int) -> Row:
        assert self._tokens is not None
        bounds = self._windows[self._rows[index] : self._rows[index + 1] + 1]
        return [self._tokens[start:stop] for start, stop in itertools.pairwise(bounds)]


class Mixture:
    """An epoch as long as all sources together, of which each has its share.

    A source with too few examples repeats. One with too many goes on in the next epoch.
    """

    def __init__(
        self, sources: Sequence[StoredRows], shares: Sequence[float], epoch: int = 0
    ) -> None:
        self._sources, self._shares, self._epoch = sources, shares, epoch
        total = sum(map(len, sources))
        self._starts = np.cumsum([0, *(max(round(share * total), 1) for share in shares)]).tolist()

    def __len__(self) -> int:
        return self._starts[-1]

    def for_epoch(self, epoch: int) -> Self:
        return type(self)(self._sources, self._shares, epoch)

    def __getitem__(self, index: int) -> Example:
        index = _spread(index, len(self))
        number = next(n for n, stop in enumerate(self._starts[1:]) if index < stop)
        (start, stop), source = self._starts[number : number + 2], self._sources[number]
        return source[_spread(self._epoch * (stop - start) + index - start, len(source))]


def _spread(index: int, size: int) -> int:
    """A permutation of range(size), in which any run of indices lies all over the range."""
    strides = itertools.count(max(round(size * GOLDEN_RATIO), 1))
    return index * next(each for each in strides if math.gcd(each, size) == 1) % size


class StreamedSource:
    """One shard of one source, without end. It remembers where its present block has begun."""

    def __init__(
        self,
        files: NumberedFiles,
        reader: Reader,
        packer: Packer,
        shard: int,
        shards: int,
        seed: int,
    ) -> None:
        self._reader, self._packer, self._seed = reader, packer, (seed, shard, files[0][0])
        # With too few files to share out, the shards take turns within each.
        is_by_file = len(files) >= shards
        self._files = files[shard::shards] if is_by_file else files
        self._turn = (0, 1) if is_by_file else (shard, shards)
        self._has_warned = False
        self.position = [0, 0, 0, 0]  # the epoch, file and document of the block, and rows taken

    def rows(self) -> Iterator[Row]:
        epoch, first_file, first_document, taken = self.position
        while True:
            places: list[tuple[int, int]] = []
            is_empty = not (first_file or first_document or taken)
            documents = self._documents(epoch, first_file, first_document, places)
            for block in self._packer.blocks(documents):
                rows, start = self._packer.rows(block), places[0]
                places.clear()
                self._warn_of_first_cuts()
                order = np.random.default_rng([*self._seed, epoch, *start]).permutation(len(rows))
                for count in range(taken, len(rows)):
                    self.position, is_empty = [epoch, *start, count + 1], False
                    yield rows[order[count]]
                taken = 0
            if is_empty:
                raise InputError(
                    f"{self._files[0][1]}: leaves a shard nothing to train on; give more data, or "
                    "lower task.data_shards"
                )
            epoch, first_file, first_document = epoch + 1, 0, 0

    def _warn_of_first_cuts(self) -> None:
        for note in () if self._has_warned else self._packer.notes():
            logger.warning("so far in this stream, %s", note)
            self._has_warned = True

    def _documents(
        self, epoch: int, first_file: int, first_document: int, places: list[tuple[int, int]]
    ) -> Iterator[Document]:
        """Each document's place is added to `places` as it is read."""
        order = np.random.default_rng([*self._seed, epoch]).permutation(len(self._files))
        own, turns = self._turn
        for turn in range(first_file, len(order)):
            number, file = self._files[order[turn]]
            documents = enumerate(self._reader.documents(file))
            for index, document in itertools.islice(documents, first_document, None):
                if (number + index) % turns == own and not self._reader.is_held_out(number, index):
                    places.append((turn, index))
                    yield document
            first_document = 0


class StreamedMixture:
    """Takes each example from the source that is furthest behind its share."""

    def __init__(
        self, sources: Sequence[StreamedSource], shares: Sequence[float], length: int
    ) -> None:
        self._sources, self._shares, self._length = sources, np.array(shares), length
        self.set_state({"taken": [0] * len(sources), "positions": [x.position for x in sources]})

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Example:
        number = int(np.argmin((np.array(self._taken) + 0.5) / self._shares))
        self._taken[number] += 1
        return example_of(next(self._rows[number]), self._length)

    def get_state(self) -> dict[str, Any]:
        return {"taken": list(self._taken), "positions": [x.position for x in self._sources]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._taken = list(state["taken"])
        for source, position in zip(self._sources, state["positions"], strict=True):
            source.position = position
        self._rows = [source.rows() for source in self._sources]
