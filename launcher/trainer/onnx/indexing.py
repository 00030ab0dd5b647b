"""Lowering rules for the primitives that move elements: slices, gathers and the like."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from launcher.trainer.onnx.arithmetic import Rule
from launcher.trainer.onnx.builder import Builder, Unsupported, constant, integers
from launcher.trainer.onnx.graph import Value

Shape = Sequence[int]


def _along(axis: int, rank: int, size: int) -> list[int]:
    return [size if each == axis else 1 for each in range(rank)]


def _iota(b: Builder, dtype: Any, shape: Shape, dimension: int, **_: Any) -> Value:
    counted = np.arange(shape[dimension]).reshape(_along(dimension, len(shape), shape[dimension]))
    return b.expand(constant(counted, dtype), shape)


def _broadcast(b: Builder, x: Value, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Value:
    x = x.unexpanded or x
    sizes = dict(zip(broadcast_dimensions[::-1], x.shape[::-1], strict=False))
    return b.expand(b.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(b: Builder, x: Value, new_sizes: Shape, dimensions: Shape | None, **_: Any) -> Value:
    return b.reshape(b.transpose(x, dimensions or ()), new_sizes)


def _squeeze(b: Builder, x: Value, dimensions: Shape) -> Value:
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dimensions])


def _slice(
    b: Builder, x: Value, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Value:
    x = b.slice(x, start_indices, limit_indices)
    for axis, stride in enumerate(strides or ()):
        if stride != 1:  # PopART's Slice takes no steps
            x = b.take(x, constant(np.arange(0, x.shape[axis], stride), np.int32), axis)
    return x


def _reverse(b: Builder, x: Value, dimensions: Shape) -> Value:
    for axis in dimensions:
        x = b.take(x, constant(np.arange(x.shape[axis])[::-1], np.int32), axis)
    return x


def _split(b: Builder, x: Value, sizes: Shape, axis: int) -> list[Value]:
    def piece(start: int, stop: int) -> Value:
        starts = [start * (each == axis) for each in range(x.rank)]
        return b.slice(x, starts, (*x.shape[:axis], stop, *x.shape[axis + 1 :]))

    return [piece(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _tile(b: Builder, x: Value, reps: Shape) -> Value:
    shape = tuple(int(size) for size in np.multiply(x.shape, reps))
    return b.add("Tile", [x, integers(reps)], Value(shape, x.dtype))


def pad(b: Builder, x: Value, filling: Value, padding_config: Sequence[Shape]) -> Value:
    before, after, between = np.reshape(padding_config, (-1, 3)).astype(int).T
    if between.any():
        raise Unsupported("with padding between the elements")
    x = b.slice(x, np.maximum(-before, 0), x.shape + np.minimum(after, 0))
    before, after = np.maximum(before, 0), np.maximum(after, 0)
    if not (before.any() or after.any()):
        return x
    if filling.constant is None:
        raise Unsupported("with a value that is no constant")
    if x.is_float:
        inputs = [x, integers([*before, *after]), b.cast(filling, x.dtype)]
        return b.add("Pad", inputs, Value(tuple((x.shape + before + after).tolist()), x.dtype))
    for axis in map(int, np.flatnonzero(before + after)):  # onnxruntime pads few other types
        shapes = [(*x.shape[:axis], int(n[axis]), *x.shape[axis + 1 :]) for n in (before, after)]
        left, right = (b.expand(b.cast(filling, x.dtype), shape) for shape in shapes)
        x = b.concatenate([left, x, right], axis)
    return x


def _clamped(b: Builder, index: Value, highest: int) -> Value:
    """Clamp indices as JAX does, since one out of range is an error to onnxruntime."""
    if index.constant is not None:
        return constant(np.clip(index.constant, 0, highest), np.int32)
    index = b.extreme("Max", b.cast(index, np.int32), constant(0, np.int32))
    return b.extreme("Min", index, constant(highest, np.int32))


def _dynamic_slice(b: Builder, x: Value, *starts: Value, slice_sizes: Shape) -> Value:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            start = _clamped(b, start, x.shape[axis] - size)
            x = b.take(x, b.each("Add", start, constant(np.arange(size), np.int32)), axis)
    return x


def _dynamic_update(b: Builder, x: Value, update: Value, *starts: Value) -> Value:
    """Each place looks up the element of the update that it would get, if it gets any."""
    is_inside = constant(True)
    for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
        start = _clamped(b, start, x.shape[axis] - size)
        offsets = b.each("Sub", constant(np.arange(x.shape[axis]), np.int32), start)
        nearest = _clamped(b, offsets, size - 1)
        fits = b.reshape(b.each("Equal", offsets, nearest), _along(axis, x.rank, x.shape[axis]))
        update, is_inside = b.take(update, nearest, axis), b.each("And", is_inside, fits)
    return b.where(is_inside, update, x)


def _gather(
    b: Builder,
    x: Value,
    indices: Value,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Value:
    """The axes that are looked up are flattened into rows, so that one plain Gather will do."""
    numbers, lookups = dimension_numbers, indices.shape[:-1]
    indexed, batched = list(numbers.start_index_map), list(numbers.operand_batching_dims)
    whole = [axis for axis in range(x.rank) if axis not in indexed + batched]
    x = b.slice(
        x, [0] * x.rank, [slice_sizes[n] if n in whole else x.shape[n] for n in range(x.rank)]
    )

    # A row number for each lookup, and each place in its window.
    window = [slice_sizes[axis] for axis in indexed]
    rank, rows = len(lookups) + len(window), math.prod(x.shape[n] for n in batched + indexed)
    strides = np.cumprod([1, *(x.shape[n] for n in (batched + indexed)[:0:-1])])[::-1].tolist()
    places = [*numbers.start_indices_batching_dims, *range(len(lookups), rank)]
    sizes = [*(x.shape[axis] for axis in batched), *window]
    offsets = np.zeros([1] * rank, np.int32)
    for place, size, stride in zip(places, sizes, strides, strict=True):
        offsets = offsets + stride * np.arange(size).reshape(_along(place, rank, size))
    terms, in_range = [constant(offsets, np.int32)] * bool(offsets.size > 1), []
    for position, (axis, stride) in enumerate(zip(indexed, strides[len(batched) :], strict=True)):
        start = b.reshape(b.row(indices, position, len(lookups)), [*lookups, *[1] * len(window)])
        clamped = _clamped(b, start, x.shape[axis] - slice_sizes[axis])
        in_range.append(b.each("Equal", b.cast(start, np.int32), clamped))
        terms.append(b.each("Mul", clamped, stride) if stride > 1 else clamped)

    table = b.reshape(
        b.transpose(x, batched + indexed + whole), [rows, *(x.shape[n] for n in whole)]
    )
    found = b.take(table, functools.reduce(functools.partial(b.each, "Add"), terms), axis=0)
    if mode.name == "FILL_OR_DROP":
        is_valid = functools.reduce(functools.partial(b.each, "And"), in_range)
        is_valid = b.reshape(is_valid, [*lookups, *[1] * (found.rank - len(lookups))])
        found = b.where(is_valid, found, constant(fill_value, x.dtype))

    # Now the axes are the lookups', and then those of the windows; JAX interleaves them.
    kept = [axis for axis in indexed + whole if axis not in numbers.collapsed_slice_dims]
    found = b.reshape(found, [*lookups, *(slice_sizes[axis] for axis in kept)])
    of_windows = (len(lookups) + kept.index(axis) for axis in sorted(kept))
    of_lookups = iter(range(len(lookups)))
    order = [
        next(of_windows if n in numbers.offset_dims else of_lookups) for n in range(found.rank)
    ]
    return b.transpose(found, order)


def _unchanged(b: Builder, *values: Value, **_: Any) -> list[Value]:
    return list(values)


# These only advise XLA.
HINTS = ("copy", "device_put", "name", "optimization_barrier", "sharding_constraint")

RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda b, *values, dimension: b.concatenate(values, dimension),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "iota": _iota,
    "pad": pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": lambda b, *values, axis: b.stack(values, axis),
    "tile": _tile,
    "transpose": lambda b, x, permutation: b.transpose(x, permutation),
    "unstack": lambda b, x, axis: [b.row(x, index, axis) for index in range(x.shape[axis])],
}
RULES |= dict.fromkeys(HINTS, _unchanged)
