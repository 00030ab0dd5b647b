"""Nested dicts, addressed by dotted keys."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

Values = dict[str, Any]


def leaves(
    values: dict[Any, Any], prefix: str = "", into_lists: bool = False
) -> Iterator[tuple[str, Any]]:
    """Every dotted key and its value. An empty dict is one value, and by default so is a list."""
    for name, value in values.items():
        if isinstance(value, list) and into_lists:
            yield from leaves(dict(enumerate(value)), f"{prefix}{name}.", into_lists)
        elif isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.", into_lists)
        else:
            yield f"{prefix}{name}", value


def map_leaves(function: Callable[[str, Any], Any], value: Any, key: str = "") -> Any:
    """A copy in which each single value is what `function` makes of its dotted key and itself."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: map_leaves(function, x, f"{prefix}{name}") for name, x in value.items()}
    if isinstance(value, list):
        return [map_leaves(function, x, f"{prefix}{index}") for index, x in enumerate(value)]
    return function(key, value)


def escaped(value: Any) -> Any:
    """A copy of resolved values in which text that looks like an interpolation stays text."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def for_json(values: Values) -> Values:
    """JSON has no infinity or NaN, so they become text. As null, they would read as not set."""
    return map_leaves(
        lambda _, x: str(x) if isinstance(x, float) and not math.isfinite(x) else x, values
    )


def lookup(values: Values, key: str, default: Any = None) -> Any:
    """A name may have dots of its own, as a script's argument `model.width` beside `model`."""
    node: Any = values
    while isinstance(node, dict):
        if key in node:
            return node[key]
        name, dot, key = key.partition(".")
        node = node.get(name) if dot else None
    return default


def store(values: Values, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
    values[name] = value


def is_under(key: str, *sections: str) -> bool:
    """Whether a key is one of these sections, or lies in one."""
    return key in sections or (
        key.startswith(sections) and any(key.startswith(f"{section}.") for section in sections)
    )


def format_value(value: Any) -> str:
    """A value as one would type it in an override."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(format_value(item) for item in value) + "]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def format_bytes(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 4)
    return f"{size / 1024**power:,.2f} {' KMGT'[power]}iB"
