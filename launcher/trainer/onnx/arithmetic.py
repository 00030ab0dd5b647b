"""Lowering rules for JAX's elementwise primitives and reductions.

A rule takes the builder, the primitive's operands and its parameters, and returns its result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from launcher.trainer.onnx.builder import Builder, Unsupported, constant
from launcher.trainer.onnx.graph import DETACH, Value

Rule = Callable[..., Value | list[Value]]

DIRECT_OPERATORS = {
    **{name: name.title() for name in ("abs", "add", "ceil", "div", "erf", "exp", "floor", "log")},
    **{name: name.title() for name in ("mul", "neg", "sign", "sqrt", "sub")},
    **{name: name.title() for name in ("cos", "sin", "tan", "acos", "asin", "atan")},
    **{name: name.title() for name in ("cosh", "sinh", "tanh", "acosh", "asinh", "atanh")},
    **{name: name.title() for name in ("and", "not", "or")},
    "add_any": "Add",
    "eq": "Equal",
    "logistic": "Sigmoid",
}


def _alike(op: str) -> Rule:
    return lambda b, *operands, **_: b.each(op, *operands)


def _ordering(op: str, or_equal: bool = False) -> Rule:
    def rule(b: Builder, *operands: Value) -> Value:
        x, y = (b.cast(each, np.int32) if each.dtype == bool else each for each in operands)
        strict = b.each(op, x, y)
        return b.each("Or", strict, b.each("Equal", x, y)) if or_equal else strict

    return rule


def _unequal(b: Builder, x: Value, y: Value) -> Value:
    return b.each("Not", b.each("Equal", x, y))


def _xor(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype != bool:
        raise Unsupported(f"on {x.dtype}")
    return _unequal(b, x, y)


def _integer_power(b: Builder, x: Value, y: int) -> Value:
    # Pow's gradient takes a logarithm, which a negative base does not have.
    if y == 0:
        return b.expand(constant(1, x.dtype), x.shape)
    power = functools.reduce(lambda total, _: b.each("Mul", total, x), range(abs(y) - 1), x)
    return power if y > 0 else b.each("Reciprocal", power)


def _erfc(b: Builder, x: Value) -> Value:
    """Past 2, 1 - erf(x) has few digits left, and Laplace's continued fraction has them all."""
    is_far = b.each("Greater", x, 2)
    fraction = far = b.where(is_far, x, constant(2, x.dtype))
    for depth in range(12, 0, -1):
        fraction = b.each("Add", far, b.each("Div", depth / 2, fraction))
    bell = b.each("Mul", b.each("Exp", b.each("Neg", b.each("Mul", far, far))), np.pi**-0.5)
    return b.where(is_far, b.each("Div", bell, fraction), b.each("Sub", 1, b.each("Erf", x)))


def _expm1(b: Builder, x: Value, **_: Any) -> Value:
    """Unlike exp(x) - 1, this keeps its digits near 0."""
    return b.each("Mul", b.each("Tanh", b.each("Mul", x, 0.5)), b.each("Add", b.each("Exp", x), 1))


def _log1p(b: Builder, x: Value, **_: Any) -> Value:
    is_small = b.each("Less", b.each("Abs", x), 0.5)
    small = b.where(is_small, x, constant(0, x.dtype))
    near = b.each("Mul", b.each("Atanh", b.each("Div", small, b.each("Add", small, 2))), 2)
    return b.where(is_small, near, b.each("Log", b.each("Add", x, 1)))


def _round(b: Builder, x: Value, rounding_method: Any) -> Value:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return b.each("Round", x)
    return b.each("Mul", b.each("Sign", x), b.each("Floor", b.each("Add", b.each("Abs", x), 0.5)))


def _select(b: Builder, which: Value, first: Value, *others: Value) -> Value:
    if which.dtype == bool:
        return b.where(which, others[0], first)
    for number, other in enumerate(others, 1):
        first = b.where(b.each("Equal", which, number), other, first)
    return first


def _stop_gradient(b: Builder, x: Value) -> Value:
    return b.each(DETACH, x) if b.is_training and x.is_float else x


def _reduction(op: str) -> Rule:
    def rule(b: Builder, x: Value, axes: Sequence[int], **_: Any) -> Value:
        wide = b.cast(x, np.int32) if x.dtype == bool else x
        return b.cast(b.reduce(op, wide, axes), x.dtype)

    return rule


def _position_of(op: str) -> Rule:
    def rule(b: Builder, x: Value, axes: Sequence[int], index_dtype: Any) -> Value:
        (axis,) = axes
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        x = b.cast(x, np.int32) if x.dtype == bool else x
        found = b.add(op, [x], Value(shape, np.dtype(np.int64)), axis=axis, keepdims=0)
        return b.cast(found, index_dtype)

    return rule


def _cumulative_sum(b: Builder, x: Value, axis: int, reverse: bool) -> Value:
    inputs = [x, constant(axis, np.int32)]
    return b.add("CumSum", inputs, Value(x.shape, x.dtype), reverse=int(reverse))


RULES: dict[str, Rule] = {
    **{name: _alike(op) for name, op in DIRECT_OPERATORS.items()},
    "argmax": _position_of("ArgMax"),
    "argmin": _position_of("ArgMin"),
    "clamp": lambda b, low, x, high: b.extreme("Min", b.extreme("Max", x, low), high),
    "convert_element_type": lambda b, x, new_dtype, **_: b.cast(x, new_dtype),
    "cumsum": _cumulative_sum,
    "erfc": _erfc,
    "exp2": lambda b, x, **_: b.each("Exp", b.each("Mul", x, np.log(2))),
    "expm1": _expm1,
    "ge": _ordering("Greater", or_equal=True),
    "gt": _ordering("Greater"),
    "integer_pow": _integer_power,
    "is_finite": lambda b, x: b.each("Less", b.each("Abs", x), np.inf),
    "le": _ordering("Less", or_equal=True),
    "log1p": _log1p,
    "lt": _ordering("Less"),
    "max": lambda b, x, y: b.extreme("Max", x, y),
    "min": lambda b, x, y: b.extreme("Min", x, y),
    "ne": _unequal,
    "pow": lambda b, x, y: b.each("Pow", x, b.cast(y, x.dtype)),
    "reduce_and": _reduction("ReduceMin"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "reduce_prod": _reduction("ReduceProd"),
    "reduce_sum": _reduction("ReduceSum"),
    "rem": lambda b, x, y: b.each("Mod", x, y, fmod=1),
    "round": _round,
    "rsqrt": lambda b, x, **_: b.each("Reciprocal", b.each("Sqrt", x)),
    "select_n": _select,
    "square": lambda b, x: b.each("Mul", x, x),
    "stop_gradient": _stop_gradient,
    "xor": _xor,
}
