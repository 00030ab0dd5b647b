"""Lowering rules for matrix products, convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from launcher.trainer.onnx.arithmetic import Rule
from launcher.trainer.onnx.builder import Builder, Unsupported, constant
from launcher.trainer.onnx.graph import Value
from launcher.trainer.onnx.indexing import Shape, pad


def _sizes(x: Value, axes: Sequence[int]) -> list[int]:
    return [x.shape[axis] for axis in axes]


def _dot(
    b: Builder, x: Value, y: Value, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Value:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(x.rank) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.rank) if axis not in (*y_summed, *y_batch)]
    batch, of_x, of_y = _sizes(x, x_batch), _sizes(x, x_free), _sizes(y, y_free)
    terms, columns = math.prod(_sizes(x, x_summed)), math.prod(of_y)
    # Against a plain matrix, MatMul takes any number of leading axes.
    rows = of_x if of_x and not batch else [math.prod(of_x)]

    dtype = np.dtype(preferred_element_type or x.dtype)
    x = b.reshape(b.transpose(x, [*x_batch, *x_free, *x_summed]), [*batch, *rows, terms])
    y = b.reshape(b.transpose(y, [*y_batch, *y_summed, *y_free]), [*batch, terms, columns])
    operands = [b.cast(x, dtype), b.cast(y, dtype)]
    product = b.add("MatMul", operands, Value((*batch, *rows, columns), dtype))
    return b.reshape(product, [*batch, *of_x, *of_y])


def _positions(lengths: Shape, window: Shape, strides: Shape) -> list[int]:
    return ((np.subtract(lengths, window)) // strides + 1).tolist()


def _convolve(
    b: Builder,
    x: Value,
    kernel: Value,
    window_strides: Shape,
    padding: Sequence[Shape],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Value:
    if max(lhs_dilation) > 1 or batch_group_count > 1 or np.min(padding) < 0:
        raise Unsupported("when transposed, cropping, or grouped by batch")
    x = b.transpose(x, dimension_numbers.lhs_spec)
    kernel = b.transpose(kernel, dimension_numbers.rhs_spec)
    reach = np.subtract(kernel.shape[2:], 1) * rhs_dilation + 1
    positions = _positions(x.shape[2:] + np.sum(padding, axis=1), reach.tolist(), window_strides)
    result = b.add(
        "Conv",
        [x, kernel],
        Value((x.shape[0], kernel.shape[0], *positions), x.dtype),
        kernel_shape=list(kernel.shape[2:]),
        strides=list(window_strides),
        dilations=list(rhs_dilation),
        pads=np.transpose(padding).ravel().tolist(),
        group=feature_group_count,
    )
    return b.transpose(result, np.argsort(dimension_numbers.out_spec).tolist())


def _pooling(op: str, filling: float) -> Rule:
    def rule(
        b: Builder,
        x: Value,
        window_dimensions: Shape,
        window_strides: Shape,
        padding: Sequence[Shape],
        base_dilation: Shape,
        window_dilation: Shape,
    ) -> Value:
        x = pad(b, x, constant(filling, x.dtype), [(*ends, 0) for ends in padding])
        pooled = [n for n in range(x.rank) if window_dimensions[n] * window_strides[n] > 1]
        if max(*base_dilation, *window_dilation) > 1 or not 0 < len(pooled) <= 2:
            raise Unsupported("with dilation, or over more than two axes")
        others = [axis for axis in range(x.rank) if axis not in pooled]
        window, strides = (
            [each[n] for n in pooled] for each in (window_dimensions, window_strides)
        )
        positions = _positions(_sizes(x, pooled), window, strides)
        leading = (math.prod(_sizes(x, others)), 1)
        planes = b.reshape(b.transpose(x, others + pooled), [*leading, *_sizes(x, pooled)])
        result = Value((*leading, *positions), x.dtype)
        b.add(op, [planes], result, kernel_shape=window, strides=strides)
        if op == "AveragePool":
            result = b.each("Mul", result, math.prod(window))
        result = b.reshape(result, [*_sizes(x, others), *positions])
        return b.transpose(result, np.argsort(others + pooled).tolist())

    return rule


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "reduce_window_max": _pooling("MaxPool", -np.inf),
    "reduce_window_sum": _pooling("AveragePool", 0),
}
