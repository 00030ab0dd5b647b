"""Keeping the text of values that Hydra and YAML read as numbers or booleans, as 1.10 and `no`.

While a config is merged, such a value is a *marked* string that holds both its text and what it
was read as. Only a script's command and arguments keep the text. Their frozen form is plain:
`task.args` has the values, and `task.args_as_typed` the text of each that is passed bare.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, Self

from launcher.config.values import Values, is_under, map_leaves

SCRIPT_KEYS = ("task.args", "task.command")
AS_TYPED = "args_as_typed"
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


def _is_marked(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(MARK) and value.count(MARK) == 2


def text_of(value: Any) -> str:
    return value.rpartition(MARK)[2] if _is_marked(value) else str(value)


def value_of(value: Any) -> Any:
    """What Hydra or YAML would have read."""
    if isinstance(value, TypedNumber):
        return json.loads(json.dumps(value))
    return json.loads(value.split(MARK)[1]) if _is_marked(value) else value


def marked_for_scripts(value: Any, key: str = "") -> Any:
    """A copy in which only what may be a script's command or argument has its text."""

    def convert(inner: str, item: Any) -> Any:
        if not is_under(inner, *SCRIPT_KEYS):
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


def settle(task: Values, is_script: bool) -> None:
    """Replace the marked values of a task's section by their frozen form."""
    texts = {}

    def argument(key: str, item: Any) -> Any:
        text, value = text_of(item), value_of(item)
        is_nan = isinstance(value, float) and math.isnan(value)
        if not (is_script and (_is_marked(item) or is_nan)):
            return value
        texts[key] = text
        return value if means_the_number(text, value) else text

    def word(_: str, item: Any) -> Any:
        if is_script and isinstance(item, bool):
            return json.dumps(item)
        return text_of(item) if is_script and _is_marked(item) else value_of(item)

    for name, convert in {"args": argument, "command": word}.items():
        if name in task:
            task[name] = map_leaves(convert, task[name])
    if texts:
        task[AS_TYPED] = texts


def unsettle(task: Any) -> None:
    """The reverse of `settle`, so that overrides replace a value and its text together."""
    texts = task.get(AS_TYPED) if isinstance(task, dict) else None
    if texts and isinstance(texts, dict) and isinstance(task.get("args"), dict):
        task[AS_TYPED] = {}
        task["args"] = map_leaves(
            lambda key, item: mark(texts[key], item) if _fits(texts.get(key), item) else item,
            task["args"],
        )


def as_typed(args: Values, texts: Mapping[str, str]) -> Values:
    return map_leaves(lambda key, x: Bare(texts[key]) if _fits(texts.get(key), x) else x, args)


def _fits(text: Any, value: Any) -> bool:
    """In a config that was edited by hand, a value wins over the text that it once had."""
    if not isinstance(text, str) or not isinstance(value, int | float | str):
        return False
    return text == value or (means_the_number(text, value) and float(text) == float(value))
