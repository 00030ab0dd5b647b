"""Keeping the text of values that Hydra and YAML read as numbers or booleans, as 1.10 and `no`.

While a config is merged, such a value is a *marked* string that holds both its text and what it
was read as. Only keys with `Key.ARGUMENT` keep the mark, until their section's
`freeze_text` stores the text in plain values.
"""

import json
import math
import re
from typing import Any, Self

from launcher.config.fields import Key, TargetSettings
from launcher.config.schema import keys_with, schema_of
from launcher.config.values import Values, is_under, lookup, map_leaves, store

MARK = "\uf8ff"  # a private-use character; OmegaConf's nodes take no subclass of str

# Ways to write a number in which no name or version is written. Not 1.10, 0123 or 2024_01_15.
_ONLY_A_NUMBER = re.compile(
    r"""(?![0-9e]{7,}$)  # a commit's hash
    [-+]?( (0|[1-9]\d*)? (\.(0|\d*[1-9])?)?
         | (0|[1-9]\d*)? (\.\d*)? e[-+]?\d+
         | [1-9]\d{0,2} (_\d{3})+
         | inf )""",
    re.VERBOSE | re.IGNORECASE,
)


class TypedNumber:
    """A number in an override that prints as it was typed, through Hydra's sweep functions too."""

    text: str

    def typed_as(self, text: str) -> Self:
        self.text = text
        return self

    def __str__(self) -> str:
        return self.text


class TypedInt(TypedNumber, int):
    pass


class TypedFloat(TypedNumber, float):
    pass


class Bare(str):
    """Text that is passed to a program without quotes, for it to read in its own way."""


def mark(text: str, value: float | str) -> str:
    return f"{MARK}{json.dumps(value)}{MARK}{text}"


def is_marked(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(MARK) and value.count(MARK) == 2


def text_of(value: Any) -> str:
    return value.rpartition(MARK)[2] if is_marked(value) else str(value)


def value_of(value: Any) -> Any:
    """What Hydra or YAML would have read."""
    if isinstance(value, TypedNumber):
        return json.loads(json.dumps(value))
    return json.loads(value.split(MARK)[1]) if is_marked(value) else value


def marked_in_arguments(value: Any, key: str = "") -> Any:
    """A copy in which only the values of `Key.ARGUMENT` keys have their text."""
    arguments = keys_with(Key.ARGUMENT)

    def convert(inner: str, item: Any) -> Any:
        if not is_under(inner, *arguments):
            return value_of(item)
        return mark(item.text, value_of(item)) if isinstance(item, TypedNumber) else item

    return map_leaves(convert, value, key)


def means_the_number(text: str, value: Any) -> bool:
    """Whether nothing is lost in reading this text as that value, as with 1e-3 and 0.001."""
    if isinstance(value, bool | str) or not _ONLY_A_NUMBER.fullmatch(text):
        return False
    if "inf" in text.lower():
        return value == float(text)
    digits = re.sub(r"\D", "", text.lower().partition("e")[0]).strip("0")
    is_exact = isinstance(value, int) or (len(digits) <= 17 and bool(value) == bool(digits))
    return is_exact and (isinstance(value, int) or math.isfinite(value))


def freeze_text(values: Values) -> None:
    """Remove all marks. The task's schema keeps what it needs of their text."""
    if schema := _task_schema(values):
        schema.freeze_text(values["task"])
    for key in keys_with(Key.ARGUMENT):
        if (value := lookup(values, key)) is not None:
            store(values, key, map_leaves(lambda _, item: value_of(item), value))


def thaw_text(values: Values) -> None:
    """Mark frozen values again, before overrides are applied to them."""
    if schema := _task_schema(values):
        schema.thaw_text(values["task"])


def _task_schema(values: Values) -> type[TargetSettings] | None:
    schema = schema_of("task", values.get("task"))
    return schema if schema and issubclass(schema, TargetSettings) else None
