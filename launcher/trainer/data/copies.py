"""Copies of examples, so that code which changes one in place changes only its own."""

import copy
from collections.abc import Callable, Mapping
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


def call_on_a_copy(function: Callable[[Any], Any], example: Any, *shared: object) -> Any:
    """Call a function on a copy of an example. The `shared` objects that it refers to stay.

    Large arrays, an object's too, are first passed as read-only views, and copied only if the
    function fails on that.
    """
    lent, kept = [], {id(each): each for each in shared}

    def lend(array: np.ndarray) -> np.ndarray:
        lent.append(view := array.view())
        view.flags.writeable = False
        return view

    def lend_or_copy(value: Any) -> Any:
        if id(value) in kept:
            return value
        if _is_large(value):
            return lend(value)
        large = filter(_is_large, getattr(value, "__dict__", {}).values())
        return deep_copy(value, {id(array): lend(array) for array in large})

    def deep_copy(value: Any, views: Mapping[int, Any] = {}) -> Any:
        try:
            return copy.deepcopy(value, {**kept, **views})
        except TypeError:  # such as an open file, which holds no data of its own
            return value

    try:
        return function(copied(example, lend_or_copy))
    except Exception:
        if not lent:
            raise
    return function(copied(example, deep_copy))


def _is_large(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray) and value.nbytes > MAX_COPIED_BYTES and value.dtype != object
    )
