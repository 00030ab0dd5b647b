"""Filling in what the launch knows of an interpolation that only the run can finish."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf.errors import GrammarParseError
from omegaconf.grammar_parser import parse

OUTSIDE_THE_CONFIG = re.compile(r"\$\{\s*(oc\.env|hydra)\s*:\s*([\w.@/-]+)\s*(,[^$]*)?\}")
# These mean the same in a key, and in or out of quotes.
PLAIN_TEXT = re.compile(r"[\w/.+@-]+")


def with_settled_parts(raw: str, settled: Callable[[str, str], str | None]) -> str:
    """`${oc.env:FOLD}-${now:%H}` becomes `3-${now:%H}`.

    `settled` gives the text for a resolver and its first argument, or None to leave them.
    """
    if not OUTSIDE_THE_CONFIG.search(raw):
        return raw
    try:
        parts = list(_interpolations(parse(raw)))
    except GrammarParseError:
        return raw
    for part in reversed(parts):
        start, end = part.start.start, part.stop.stop + 1
        found = OUTSIDE_THE_CONFIG.fullmatch(raw[start:end])
        text = settled(found[1], found[2]) if found else None
        if text is not None and not raw[:start].endswith("\\"):
            raw = raw[:start] + (_in_place_of(part, text) or raw[start:end]) + raw[end:]
    return raw


def _interpolations(node: Any) -> Iterator[Any]:
    """The innermost ones, from left to right."""
    inner = [x for child in getattr(node, "children", None) or () for x in _interpolations(child)]
    yield from inner or [node] * (_kind(node) == "Interpolation")


def _in_place_of(part: Any, text: str) -> str | None:
    """The text as it has to be written there. None if there is no safe way."""
    parent = part.parentCtx
    if re.search(r"[\\$]", text):
        return None
    if _kind(parent) == "Text" and _kind(parent.parentCtx) == "ConfigValue":
        return text
    if re.search("['\"]", text):
        return None
    if _kind(parent) == "Primitive" and len(parent.children) == 1:
        return f"'{text}'"  # a whole argument, which has to stay text
    if _kind(parent) == "Primitive":
        # Joined with its neighbours, it could turn into a number.
        return f"${{oc.decode:\"'{text}'\"}}"
    return text if _kind(parent) == "Text" or PLAIN_TEXT.fullmatch(text) else None


def _kind(node: Any) -> str:
    return type(node).__name__.removesuffix("Context")
