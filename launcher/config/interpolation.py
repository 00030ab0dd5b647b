"""Resolving `${...}` in plain values, key by key, so that each broken one is named.

A resume resolves them again, to carry its changes into the keys that interpolated them.
"""

import copy
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException, UnsupportedInterpolationType

from launcher.config.hiding import (
    HINTS,
    ResolverOutputs,
    hidden_after_resolving,
    with_earlier_references,
)
from launcher.config.limits import refuse_long_interpolations
from launcher.config.overrides import put, value_at
from launcher.config.resolvers import ADVICE, RunValues, launchers_resolvers, load_users_resolvers
from launcher.config.secrets import masked
from launcher.config.values import Values, escaped, format_value, map_leaves
from launcher.errors import InputError, Problem
from launcher.wording import first_line

UNRESOLVED = re.compile(r"\$\{|\?\?\?")
PLAIN_REFERENCE = re.compile(r"\$\{(\w[\w.-]*)\}")
# Beside such a reference, the starts of the resolvers that read no key of the config.
KNOWN_FORMS = re.compile(rf"{PLAIN_REFERENCE.pattern}|\$\{{(oc\.env|now|hydra):")


def unresolved(node: Any) -> Any:
    """A node of Hydra's config as plain values, with each interpolation as it was typed."""
    return OmegaConf.to_container(node, resolve=False)


class Resolver:
    """Resolves for all points, so that ${now:} is one moment and secrets share no variable."""

    def __init__(self, config_dirs: Sequence[Path]) -> None:
        self._config_dirs = config_dirs
        self._cache: dict[str, Any] = defaultdict(dict)
        self._secrets: dict[str, list[str]] = {}
        self._parts: dict[str, Values | None] = {}

    def resolve(self, values: Values, problems: list[str], run_values: RunValues) -> Values:
        """The values with every interpolation resolved. A key that cannot be is dropped."""
        if (text := repr(part := _referring_part(values))) == "{}":
            return values
        if part is not None and not HINTS.search(text):
            # Handing OmegaConf a whole config takes ten times as long as the rest of a plan.
            if text not in self._parts or "${hydra:" in text or "${oc.env:" in text:
                found: list[str] = []
                resolved = self._resolved(part, found, run_values)
                self._parts[text] = None if found or HINTS.search(repr(resolved)) else resolved
            if known := self._parts[text]:
                return _overlaid(values, known)
        return self._resolved(values, problems, run_values)

    def _resolved(self, values: Values, problems: list[str], run_values: RunValues) -> Values:
        root = _as_config(values, problems)
        OmegaConf.set_cache(root, self._cache)
        # Each step runs some of the user's code, so it is taken only while a resolver is unknown.
        loading = load_users_resolvers(self._config_dirs, values)
        while True:
            outputs, errors = ResolverOutputs(), dict[str, tuple[Any, Exception]]()
            with launchers_resolvers(run_values, outputs):
                resolved = _resolve_section(root, values, "", errors)
            is_unknown = any(_lacks_a_resolver(error) for _, error in errors.values())
            if not is_unknown or next(loading, ...) is ...:
                break
        self._cache.update(OmegaConf.get_cache(root))
        problems += [_explained(key, *failure) for key, failure in errors.items()]
        return hidden_after_resolving(resolved, values, outputs, self._secrets, problems)


def _referring_part(values: Values) -> Values | None:
    """The unresolved keys, and the values that they name. None if others may be read too."""
    part: Values = {}
    waiting = list(_unresolved_paths(values))
    for _, value in list(waiting):
        text = format_value(value)
        if "???" in text or "${" in KNOWN_FORMS.sub("", text):
            return None
        waiting += [(tuple(name.split(".")), None) for name in PLAIN_REFERENCE.findall(text)]
    for (*sections, name), _ in waiting:
        source, target = values, part
        for section in sections:
            if not isinstance(source := source.get(section), dict):  # type: ignore[assignment]
                return None
            target = target.setdefault(section, {})
        if name not in source:
            return None
        target[name] = copy.deepcopy(source[name])
    return part


def _unresolved_paths(values: Values, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    for name, value in values.items():
        if isinstance(value, dict | list | str) and UNRESOLVED.search(repr(value)):
            if isinstance(value, dict):
                yield from _unresolved_paths(value, (*path, name))
            else:
                yield (*path, name), value


def _overlaid(values: Values, part: Values) -> Values:
    """The values with copies of the part's in their place."""
    return values | {
        name: _overlaid(values[name], value)
        if isinstance(values[name], dict)
        else copy.deepcopy(value)
        for name, value in part.items()
    }


def _as_config(values: Values, problems: list[str]) -> DictConfig:
    try:
        refuse_long_interpolations(values)
    except InputError as error:
        raise InputError(*problems, *error.problems) from None
    try:
        return OmegaConf.create(values)
    except OmegaConfBaseException as error:
        raise InputError(*problems, f"{error.full_key}: {_reason(error)}") from None


def _lacks_a_resolver(error: Exception) -> bool:
    return isinstance(error, UnsupportedInterpolationType)


def _explained(key: str, value: Any, error: Exception) -> Problem:
    if isinstance(error, _NoValue):
        return Problem(f"{key}=???: has no value yet; give one, as {key}=VALUE", key)
    advice = ADVICE if _lacks_a_resolver(error) else "mend the interpolation"
    return Problem(f"{key}={value}: {_reason(error)}; {advice}", key)


class _NoValue(Exception):
    pass


def _is_resolved(value: Any) -> bool:
    if isinstance(value, str):
        return value != "???" and "${" not in value
    if isinstance(value, dict):
        return all(map(_is_resolved, value.values()))
    return not isinstance(value, list) or all(map(_is_resolved, value))


def _resolve_section(
    node: DictConfig, raw: Values, prefix: str, errors: dict[str, tuple[Any, Exception]]
) -> Values:
    resolved = {}
    for name, value in raw.items():
        key = f"{prefix}{name}"
        if _is_resolved(value):
            resolved[name] = value
        elif value == "???":
            errors[key] = value, _NoValue()
        elif isinstance(value, dict):
            resolved[name] = _resolve_section(node[name], value, f"{key}.", errors)
        else:
            try:
                item = node[name]
                if OmegaConf.is_config(item):
                    item = OmegaConf.to_container(item, resolve=True, throw_on_missing=True)
                resolved[name] = item
            except OmegaConfBaseException as error:
                errors[key] = value, error
    return resolved


def _reason(error: Exception) -> str:
    return masked(first_line(error)).rstrip(".")


INTERPOLATION = re.compile(r"(?<!\\)\$\{(?!secret:\w+\})")


def interpolations_in(values: Values) -> dict[str, Any]:
    """Each key of unresolved values that interpolates, with its text or its list."""
    return {
        ".".join(map(str, path)): copy.deepcopy(value)
        for path, value in _unresolved_paths(values if "${" in repr(values) else {})
        if INTERPOLATION.search(format_value(value))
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
            message = (
                f"{key}={format_value(text)}: follows a key that you change, "
                "and cannot be worked out "
                f"again; give its value too, as {key}=VALUE"
            )
            problems.append(Problem(message, key))
        else:
            carried.add(key)
    return carried


def _names_a_changed_key(text: Any, frozen: Values, after: Values) -> bool:
    keys = re.findall(r"\$\{([\w.]+)\}", format_value(text))
    return any(value_at(after, key) not in (..., value_at(frozen, key)) for key in keys)


def _freezes_to(value: Any, stored: Any, working_dir: str) -> bool:
    """Whether `stored` is `value` once frozen: as text, split into words, or made absolute."""
    forms = [value, [value], map_leaves(lambda _, item: str(item), value)]
    if isinstance(value, str):
        forms.append(os.path.normpath(os.path.join(working_dir, value)))  # noqa: PTH118
        if isinstance(stored, list):
            forms += [shlex.split(value), [forms[-1]]]
    return any(with_earlier_references(form, stored) == stored for form in forms)
