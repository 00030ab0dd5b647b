"""Adding nodes to a graph, with NumPy-like methods. An operation with no effect adds none."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from launcher.trainer.onnx.graph import DETACH, OPSET, Node, Value

DTYPES = ("float32", "float16", "bool", "int32", "uint32", "int16", "uint16", "int8", "uint8")
COMPARISONS = ("Equal", "Less", "Greater")
# These only move elements about. For all others, onnxruntime has few integer types but int32.
MOVES = ("Cast", "Concat", "Expand", "Gather", "Reshape", "Slice", "Tile", "Transpose")
NARROW = ("int16", "uint16", "int8", "uint8")


class Unsupported(Exception):
    """A use of a primitive that cannot be lowered. The text follows its name: "with strides"."""


def constant(content: Any, dtype: Any = None) -> Value:
    array = np.asarray(content, dtype)
    return Value(array.shape, array.dtype, array)


def integers(numbers: Sequence[int]) -> Value:
    """A constant for a shape, axes or bounds, which ONNX wants in 64 bits."""
    return constant(list(numbers), np.int64)


def onnx_type(dtype: Any) -> int:
    if str(dtype) not in DTYPES:
        raise Unsupported(f"on {dtype}")
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@functools.cache
def _takes(op: str, position: int, dtype: Any) -> bool:
    formal = onnx.defs.get_schema(op, OPSET).inputs
    name = "float" if dtype == np.float32 else str(dtype)
    return f"tensor({name})" in formal[min(position, len(formal) - 1)].types


class Builder:
    def __init__(self, is_training: bool) -> None:
        self.is_training = is_training
        self.nodes: list[Node] = []
        self.part = self.scope = ""  # of each new node

    def add(self, op: str, inputs: Sequence[Value], output: Value, **attributes: Any) -> Value:
        if op not in MOVES and any(x.dtype.name in NARROW for x in inputs):
            wide = [self.cast(x, np.int32) if x.dtype.name in NARROW else x for x in inputs]
            dtype = np.dtype(np.int32) if output.dtype.name in NARROW else output.dtype
            result = self.add(op, wide, Value(output.shape, dtype), **attributes)
            return self.cast(result, output.dtype)
        for position, x in enumerate(inputs if op != DETACH else ()):
            if not _takes(op, position, x.dtype) or (x.dtype == np.uint32 and op not in MOVES):
                raise Unsupported(f"on {x.dtype}")
        self.nodes.append(Node(op, tuple(inputs), output, attributes, self.part, self.scope))
        return output

    def each(self, op: str, *operands: Value | float, **attributes: Any) -> Value:
        """An elementwise operator. A plain number takes the type of the last value."""
        dtype = [x for x in operands if isinstance(x, Value)][-1].dtype
        values = [x if isinstance(x, Value) else constant(x, dtype) for x in operands]
        # ONNX broadcasts by itself, so the result can stay small until something needs it whole.
        small = [value.unexpanded or value for value in values]
        shape = np.broadcast_shapes(*(value.shape for value in small))
        output = Value(shape, np.dtype(bool) if op in COMPARISONS else dtype)
        output = self.add(op, small, output, **attributes)
        return self.expand(output, np.broadcast_shapes(*(value.shape for value in values)))

    def where(self, condition: Value, x: Value, otherwise: Value) -> Value:
        if x.dtype == bool:  # onnxruntime has no Where for these
            other = self.each("And", self.each("Not", condition), otherwise)
            return self.each("Or", self.each("And", condition, x), other)
        return self.each("Where", condition, x, otherwise)

    def extreme(self, op: str, x: Value, y: Value) -> Value:
        """Max or Min, which this opset has only for floats."""
        if x.is_float:
            return self.each(op, x, y)
        return self.where(self.each("Greater" if op == "Max" else "Less", x, y), x, y)

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.dtype == (dtype := np.dtype(dtype)):
            return x
        if x.unexpanded:
            return self.expand(self.cast(x.unexpanded, dtype), x.shape)
        to = onnx_type(dtype)
        if x.constant is not None:
            with np.errstate(over="ignore"):
                return constant(x.constant, dtype)
        return self.add("Cast", [x], Value(x.shape, dtype), to=to)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        if x.shape == (shape := tuple(shape)):
            return x
        x = x.unexpanded or x
        known = None if x.constant is None else np.broadcast_to(x.constant, shape)
        return self.add("Expand", [x, integers(shape)], Value(shape, x.dtype, known, x))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if x.shape == (shape := tuple(shape)):
            return x
        if x.constant is not None and not x.unexpanded:
            return constant(x.constant.reshape(shape))
        return self.add("Reshape", [x, integers(shape)], Value(shape, x.dtype))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if (order := [int(axis) for axis in order]) == sorted(order):
            return x
        if x.constant is not None and not x.unexpanded:
            return constant(x.constant.transpose(order))
        shape = tuple(x.shape[axis] for axis in order)
        return self.add("Transpose", [x], Value(shape, x.dtype), perm=order)

    def slice(self, x: Value, starts: Sequence[int], stops: Sequence[int]) -> Value:
        shape = tuple(int(stop - start) for start, stop in zip(starts, stops, strict=True))
        if shape == x.shape:
            return x
        return self.add("Slice", [x, integers(starts), integers(stops)], Value(shape, x.dtype))

    def take(self, x: Value, indices: Value, axis: int) -> Value:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return self.add("Gather", [x, indices], Value(shape, x.dtype), axis=axis)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        first, *rest = values = [value for value in values if value.shape[axis]]
        if not rest:
            return first
        length = sum(value.shape[axis] for value in values)
        shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
        return self.add("Concat", values, Value(shape, first.dtype), axis=axis)

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        shape = (*values[0].shape[:axis], 1, *values[0].shape[axis:])
        return self.concatenate([self.reshape(value, shape) for value in values], axis)

    def row(self, x: Value, index: int, axis: int) -> Value:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        starts = [index * (each == axis) for each in range(x.rank)]
        return self.reshape(self.slice(x, starts, (*before, index + 1, *after)), before + after)

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Value:
        if not axes:  # to ONNX, that would mean all of them
            return x
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return self.add(op, [x], Value(shape, x.dtype), axes=[*map(int, axes)], keepdims=0)
