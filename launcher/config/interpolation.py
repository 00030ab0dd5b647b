"""Resolving `${...}` in plain values, key by key, so that each broken one is named."""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException, UnsupportedInterpolationType

from launcher.config.hiding import hidden_after_resolving
from launcher.config.limits import refuse_if_tangled
from launcher.config.resolvers import ADVICE, launchers_resolvers
from launcher.config.run_values import RunValues
from launcher.config.secrets import masked
from launcher.config.values import Values
from launcher.errors import InputError
from launcher.wording import first_line


def escaped(value: Any) -> Any:
    """A copy of resolved values in which text that looks like an interpolation stays text."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def unresolved(node: Any) -> Any:
    """A node of Hydra's config as plain values, with each interpolation as it was typed."""
    return OmegaConf.to_container(node, resolve=False)


def resolve(
    values: Values,
    resolver_cache: dict[str, Any],
    problems: list[str],
    run_values: RunValues,
    more_resolvers: Iterator[None],
) -> Values:
    """Keys that cannot be resolved are dropped.

    Each step of `more_resolvers` runs some of the user's code, so it is taken only while a
    resolver is unknown.
    """
    if _is_settled(values):
        return values
    try:
        refuse_if_tangled(values)
    except InputError as error:
        raise InputError(*problems, *error.problems) from None
    try:
        root = OmegaConf.create(values)
    except OmegaConfBaseException as error:
        raise InputError(*problems, f"{error.full_key}: {_reason(error)}") from None
    OmegaConf.set_cache(root, resolver_cache)
    while True:
        plain: set[str] = set()
        errors: dict[str, Exception] = {}
        with launchers_resolvers(run_values, plain):
            resolved = _resolve_section(root, values, "", errors)
        if not any(map(_lacks_a_resolver, errors.values())) or next(more_resolvers, ...) is ...:
            break
    resolver_cache.update(OmegaConf.get_cache(root))
    problems += [_explained(setting, error) for setting, error in errors.items()]
    return hidden_after_resolving(resolved, plain)


def _lacks_a_resolver(error: Exception) -> bool:
    return isinstance(error, UnsupportedInterpolationType)


def _explained(setting: str, error: Exception) -> str:
    if isinstance(error, _NoValue):
        return f"{setting}=???: has no value yet; give one, as {setting}=VALUE"
    advice = ADVICE if _lacks_a_resolver(error) else "mend the interpolation"
    return f"{setting}: {_reason(error)}; {advice}"


class _NoValue(Exception):
    pass


def _is_settled(value: Any) -> bool:
    if isinstance(value, str):
        return value != "???" and "${" not in value
    if isinstance(value, dict):
        return all(map(_is_settled, value.values()))
    return not isinstance(value, list) or all(map(_is_settled, value))


def _resolve_section(
    node: DictConfig, raw: Values, prefix: str, errors: dict[str, Exception]
) -> Values:
    resolved = {}
    for name, value in raw.items():
        key = f"{prefix}{name}"
        if _is_settled(value):
            resolved[name] = value
        elif value == "???":
            errors[key] = _NoValue()
        elif isinstance(value, dict):
            resolved[name] = _resolve_section(node[name], value, f"{key}.", errors)
        else:
            try:
                item = node[name]
                if OmegaConf.is_config(item):
                    item = OmegaConf.to_container(item, resolve=True, throw_on_missing=True)
                resolved[name] = item
            except OmegaConfBaseException as error:
                errors[f"{key}={value}"] = error
    return resolved


def _reason(error: Exception) -> str:
    return masked(first_line(error)).rstrip(".")
