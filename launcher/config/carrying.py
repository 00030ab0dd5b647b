"""Carrying a resume's changes into the keys that interpolated them when the run was launched."""

import copy
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from launcher.config.hiding import with_earlier_references
from launcher.config.interpolation import escaped
from launcher.config.overrides import put, value_at
from launcher.config.values import Values, format_value, leaves, map_leaves

INTERPOLATION = re.compile(r"(?<!\\)\$\{(?!secret:\w+\})")


def interpolations_in(values: Values) -> dict[str, Any]:
    """Each key of unresolved values that interpolates, with its text or its list."""
    return {
        key: copy.deepcopy(value)
        for key, value in leaves(values if "${" in repr(values) else {})
        if isinstance(value, str | list) and INTERPOLATION.search(format_value(value))
    }


def with_interpolations(frozen: Values, interpolations: Mapping[str, Any]) -> Values:
    """Unresolved values, as they were before they were frozen."""
    values = escaped(frozen)
    for key, text in interpolations.items():
        if value_at(values, key) is not ...:
            put(values, key, copy.deepcopy(text))
    return values


def carry(
    frozen: Values,
    amended: Values,
    interpolations: Mapping[str, Any],
    resolve: Callable[[Values], Values],
    working_dir: str,
    problems: list[str],
) -> set[str]:
    """Freeze again the `interpolations` in `amended` that no change reaches. Return the others."""
    before = resolve(with_interpolations(frozen, interpolations))
    after, carried = resolve(amended), set()
    for key, text in interpolations.items():
        old, new, stored = (value_at(each, key) for each in (before, after, frozen))
        is_unknown = old is ... and _names_a_changed_key(text, frozen, after)
        if repr(old) == repr(new) and not is_unknown:
            put(amended, key, escaped(stored))
        elif new is None or not _freezes_to(old, stored, working_dir):
            put(amended, key, escaped(stored))
            problems.append(
                f"{key}={format_value(text)}: follows a key that you change, "
                "and cannot be worked out "
                f"again; give its value too, as {key}=VALUE"
            )
        else:
            carried.add(key)
    return carried


def _names_a_changed_key(text: Any, frozen: Values, after: Values) -> bool:
    keys = re.findall(r"\$\{([\w.]+)\}", format_value(text))
    return any(value_at(after, key) not in (..., value_at(frozen, key)) for key in keys)


def _freezes_to(value: Any, stored: Any, working_dir: str) -> bool:
    """Freezing turns numbers into text, splits a command, and makes a path absolute."""
    forms = [value, [value], map_leaves(lambda _, item: str(item), value)]
    if isinstance(value, str):
        forms.append(os.path.normpath(os.path.join(working_dir, value)))  # noqa: PTH118
        if isinstance(stored, list):
            forms += [shlex.split(value), [forms[-1]]]
    return any(with_earlier_references(form, stored) == stored for form in forms)
