"""Resolving `${...}` in plain values, key by key, so that each broken one is named."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.limits import refuse_if_tangled
from launcher.config.values import Values
from launcher.errors import InputError
from launcher.wording import first_line


def escaped(value: Any) -> Any:
    """A copy of resolved values in which text that looks like an interpolation stays text."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def unresolved(node: Any) -> Any:
    """A node of Hydra's config as plain values, with each interpolation as it was typed."""
    return OmegaConf.to_container(node, resolve=False)


def resolve(values: Values, resolver_cache: dict[str, Any], problems: list[str]) -> Values:
    """Keys that cannot be resolved are dropped."""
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
    resolved = _resolve_section(root, values, "", problems)
    resolver_cache.update(OmegaConf.get_cache(root))
    return resolved


def _is_settled(value: Any) -> bool:
    if isinstance(value, str):
        return value != "???" and "${" not in value
    if isinstance(value, dict):
        return all(map(_is_settled, value.values()))
    return not isinstance(value, list) or all(map(_is_settled, value))


def _resolve_section(node: DictConfig, raw: Values, prefix: str, problems: list[str]) -> Values:
    resolved = {}
    for name, value in raw.items():
        key = f"{prefix}{name}"
        if _is_settled(value):
            resolved[name] = value
        elif value == "???":
            problems.append(f"{key}=???: has no value yet; give one, as {key}=VALUE")
        elif isinstance(value, dict):
            resolved[name] = _resolve_section(node[name], value, f"{key}.", problems)
        else:
            try:
                item = node[name]
                if OmegaConf.is_config(item):
                    item = OmegaConf.to_container(item, resolve=True, throw_on_missing=True)
                resolved[name] = item
            except OmegaConfBaseException as error:
                problems.append(f"{key}={value}: {_reason(error)}; mend the interpolation")
    return resolved


def _reason(error: Exception) -> str:
    return first_line(error).rstrip(".")
