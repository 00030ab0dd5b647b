"""Resolving `${...}` in plain values, key by key, so that each broken one is named."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException, UnsupportedInterpolationType

from launcher.config.hiding import Outputs, hidden_after_resolving
from launcher.config.limits import refuse_if_tangled
from launcher.config.resolvers import ADVICE, launchers_resolvers, load_users_resolvers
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


class Resolver:
    """Shared by all points, so that ${now:} is one moment and no two secrets share a variable."""

    def __init__(self, config_dirs: Sequence[Path]) -> None:
        self._config_dirs = config_dirs
        self._cache: dict[str, Any] = defaultdict(dict)
        self._secrets: dict[str, list[str]] = {}

    def resolve(self, values: Values, problems: list[str], run_values: RunValues) -> Values:
        """Keys that cannot be resolved are dropped."""
        if _is_settled(values):
            return values
        root = _as_config(values, problems)
        OmegaConf.set_cache(root, self._cache)
        # Each step runs some of the user's code, so it is taken only while a resolver is unknown.
        loading = load_users_resolvers(self._config_dirs, values)
        while True:
            outputs, errors = Outputs(), dict[str, Exception]()
            with launchers_resolvers(run_values, outputs):
                resolved = _resolve_section(root, values, "", errors)
            if not any(map(_lacks_a_resolver, errors.values())) or next(loading, ...) is ...:
                break
        self._cache.update(OmegaConf.get_cache(root))
        problems += [_explained(setting, error) for setting, error in errors.items()]
        return hidden_after_resolving(resolved, values, outputs, self._secrets, problems)


def _as_config(values: Values, problems: list[str]) -> DictConfig:
    try:
        refuse_if_tangled(values)
    except InputError as error:
        raise InputError(*problems, *error.problems) from None
    try:
        return OmegaConf.create(values)
    except OmegaConfBaseException as error:
        raise InputError(*problems, f"{error.full_key}: {_reason(error)}") from None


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
