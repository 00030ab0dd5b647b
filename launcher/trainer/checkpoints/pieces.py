"""Arrays as equal pieces, so that a process writes and reads only those that its devices hold."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from launcher.wording import first_line

# A piece is read whole, to check its checksum.
MAX_PIECE_BYTES = 2**25

Shape = tuple[int, ...]
Index = tuple[slice, ...]


class Damaged(ValueError):
    """A checkpoint's files do not hold what was written."""


@dataclass(frozen=True)
class Pieces:
    """An array on a grid of pieces, and those of them that this process has to write."""

    shape: Shape
    dtype: np.dtype[Any]
    piece_shape: Shape
    own: Mapping[Shape, np.ndarray]  # by where they start
    is_in_place: bool = False  # they are the devices' own buffers, which the next step changes

    @classmethod
    def of_shards(
        cls,
        shape: Shape,
        dtype: Any,
        shard_shape: Shape,
        shards: Iterable[tuple[Shape, np.ndarray]],
    ) -> Self:
        """From shards of one shape, each with its start. Large ones are cut further."""
        piece = _small_enough(shard_shape, np.dtype(dtype).itemsize)
        own = {
            tuple(map(sum, zip(start, within, strict=True))): np.asarray(
                shard[index_of(within, piece)]
            )
            for start, shard in shards
            for within in grid(shard_shape, piece)
        }
        return cls(shape, np.dtype(dtype), piece, own)

    @classmethod
    def of_whole(cls, array: np.ndarray) -> Self:
        return cls.of_shards(array.shape, array.dtype, array.shape, [((0,) * array.ndim, array)])


def _small_enough(shape: Shape, itemsize: int) -> Shape:
    sizes = list(shape)
    while math.prod(sizes) * itemsize > MAX_PIECE_BYTES:
        factor, axis = min((_least_factor(size), n) for n, size in enumerate(sizes) if size > 1)
        sizes[axis] //= factor
    return tuple(sizes)


def _least_factor(number: int) -> int:
    return next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)


def grid(shape: Shape, piece: Shape) -> Iterator[Shape]:
    """The start of each piece, in C order. An array without elements has none."""
    return itertools.product(*(range(0, a, b or 1) for a, b in zip(shape, piece, strict=True)))


def index_of(start: Shape, piece: Shape) -> Index:
    return tuple(slice(a, a + b) for a, b in zip(start, piece, strict=True))


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


class StoredArray:
    """An array in a checkpoint. Slicing it reads and checks just the pieces that are needed."""

    def __init__(self, name: str, entry: Mapping[str, Any], read: Callable[[Index], Any]) -> None:
        self.shape: Shape = tuple(entry["shape"])
        self.dtype, self.ndim = np.dtype(entry["dtype"]), len(self.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._name, self._read = name, read
        self._piece: Shape = tuple(entry.get("piece_shape", self.shape))
        sums = entry["crc32"] if "piece_shape" in entry else [entry["crc32"]]
        self.checksums = dict(zip(grid(self.shape, self._piece), sums, strict=False))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def __getitem__(self, index: Index) -> np.ndarray:
        """By slices without a stride, for the first axes or for all."""
        index = (*index, *[slice(None)] * (self.ndim - len(index)))
        spans = [range(size)[each] for size, each in zip(self.shape, index, strict=True)]
        result = np.empty([*map(len, spans)], self.dtype)
        axes = (
            range(span.start - span.start % size, span.stop, size) if span else ()
            for span, size in zip(spans, self._piece, strict=True)
        )
        for start in itertools.product(*axes):
            source, target = [], []
            for first, size, span in zip(start, self._piece, spans, strict=True):
                low, high = max(first, span.start), min(first + size, span.stop)
                source.append(slice(low - first, high - first))
                target.append(slice(low - span.start, high - span.start))
            result[tuple(target)] = self.piece(start)[tuple(source)]
        return result

    def piece(self, start: Shape) -> np.ndarray:
        try:
            values = np.asarray(self._read(index_of(start, self._piece)))
        except MemoryError:
            raise
        except Exception as error:  # TensorStore raises all kinds
            raise Damaged(first_line(error)[:200]) from None
        # The store can hand back flipped bits without a word.
        if values.dtype != self.dtype or checksum(values) != self.checksums[start]:
            raise Damaged(f"the checksum of {self._name} is wrong")
        return values


class StoredLayer:
    """One layer of a stored stack, which is likewise read as it is sliced."""

    def __init__(self, stack: StoredArray, layer: int) -> None:
        self._stack, self._rows = stack, slice(layer, layer + 1)
        self.shape, self.dtype, self.ndim = stack.shape[1:], stack.dtype, stack.ndim - 1
        self.nbytes = stack.nbytes // stack.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def __getitem__(self, index: Index) -> np.ndarray:
        return self._stack[(self._rows, *index)][0]
