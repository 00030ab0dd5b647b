"""Copies of examples, so that code which changes one in place changes only its own."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

IMMUTABLE = frozenset((int, float, bool, str, bytes, type(None)))
# A larger array is probably one that `augment` cuts a piece from, and is too costly to copy.
MAX_COPIED_BYTES = 2**22


def copied(value: Any, copy_other: Callable[[Any], Any] = lambda other: other) -> Any:
    """A deep copy of containers and arrays. Other objects and large arrays go to `copy_other`."""
    kind = type(value)
    if kind in IMMUTABLE or isinstance(value, np.number | np.bool_):
        return value
    if kind is dict:
        return {name: copied(item, copy_other) for name, item in value.items()}
    if kind is list or kind is tuple:
        is_flat = IMMUTABLE.issuperset(map(type, value))
        return kind(value if is_flat else [copied(item, copy_other) for item in value])
    if isinstance(value, np.ndarray) and value.nbytes <= MAX_COPIED_BYTES and value.dtype != object:
        return value.copy()
    return copy_other(value)


def copied_fields(example: Any) -> Any:
    """A copy of an example that is ready to be batched. The task's own objects are shared."""

    def copy_other(value: Any) -> Any:
        is_data = isinstance(value, np.ndarray | dict | list | set) or hasattr(value, "tocoo")
        return copy.deepcopy(value) if is_data else value

    return copied(example, copy_other)


def call_on_a_copy(function: Callable[[Any], Any], example: Any, task: object) -> Any:
    """Call a function on a copy of an example.

    Large arrays are first passed as read-only views, and copied only if the function fails on that.
    """
    lent = []

    def lend_or_copy(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype == object:
            return deep_copy(value)
        lent.append(view := value.view())
        view.flags.writeable = False
        return view

    def deep_copy(value: Any) -> Any:
        try:
            return copy.deepcopy(value, {id(task): task})
        except TypeError:  # such as an open file, which holds no data of its own
            return value

    try:
        return function(copied(example, lend_or_copy))
    except Exception:
        if not lent:
            raise
    return function(copied(example, deep_copy))
