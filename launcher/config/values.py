"""Nested dicts, addressed by dotted keys."""

import json
from collections.abc import Iterator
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


def lookup(values: Values, key: str, default: Any = None) -> Any:
    node: Any = values
    for name in key.split("."):
        if not isinstance(node, dict) or name not in node:
            return default
        node = node[name]
    return node


def store(values: Values, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
    values[name] = value


def is_under(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def spell(value: Any) -> str:
    """A value as one would type it in an override."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(spell(item) for item in value) + "]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def spell_bytes(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 4)
    return f"{size / 1024**power:,.2f} {' KMGT'[power]}iB"
