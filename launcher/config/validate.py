"""From plain values to a `Config`, with every problem in the user's own terms."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from launcher import plugins
from launcher.config.fields import SHAPE_TAGS, Key, rule_text
from launcher.config.schema import OWN, Config, keys_with, kind_of, kinds, root_app
from launcher.config.sections import log_schema
from launcher.config.sources import default_option
from launcher.config.values import Values, format_value, leaves
from launcher.errors import InputError, Problem, nearest

# What other programs call our keys.
SYNONYMS = {
    "lr": "learning_rate",
    "batch_size": "global_size",
    "max_steps": "steps",
    "dtype": "precision",
    "eps": "epsilon",
}


def parse_config(values: Values) -> Config:
    """The config of values that were checked before, such as those of a frozen config.yaml."""
    problems: list[str] = []
    if isinstance(log := values.get("log"), dict):  # a tracker may be gone by now
        known = log_schema().model_fields
        problems += [
            f"log.{key}={format_value(x)}: the run uses a tracker that is not installed here; "
            "install its package"
            for key, x in log.items()
            if x and key not in known
        ]
        values = values | {"log": {key: x for key, x in log.items() if key in known}}
    if (kind := kind_of(values.get("cluster"))) and kind not in kinds()["cluster"]:
        raise InputError(plugins.not_installed(plugins.CLUSTERS, kind))
    config = validate(values, problems)
    if problems or config is None:
        raise InputError(*problems)
    return config


def validate(values: Values, problems: list[str]) -> Config | None:
    """Add the problems of these values, and return the config that their valid keys make.

    Planning goes on with that config, so that the user hears of its problems in the same go.
    """
    try:
        return root_app().schema.model_validate(values)
    except ValidationError as failure:
        errors = failure.errors()

    valid = copy.deepcopy(values)
    for error in errors:
        _discard(valid, _path(error))
    try:
        config = root_app().schema.model_validate(valid)
    except ValidationError:
        config = None
    known = [key for key, _ in leaves(config.to_values() if config else valid)]
    for error in errors:
        key = ".".join(map(str, _path(error)))
        problems += [Problem(text, key) for text in _describe(error, values, known)]
    return config


def _path(error: ErrorDetails) -> list[Any]:
    return [word for word in error["loc"] if word not in ("[key]", *SHAPE_TAGS)]


def _discard(node: Any, path: Sequence[Any]) -> None:
    if not isinstance(node, dict) or path[0] not in node:
        return
    if len(path) > 1 and isinstance(node[path[0]], dict):
        _discard(node[path[0]], path[1:])
    else:
        del node[path[0]]


def _describe(error: ErrorDetails, values: Values, known: list[str]) -> Iterator[str]:
    path, value = _path(error), error["input"]
    key = ".".join(map(str, path))
    match error["type"]:
        case "extra_forbidden" | "invalid_key":
            for full_key, item in leaves({key: value}):
                yield f"{full_key}={format_value(item)}: {_unknown_key(full_key, values, known)}"
        case "missing":
            yield f"{key}: is missing; give it a value"
        case "unknown_kind":
            yield _unknown_kind(key, value)
        case "dict_type" if key.endswith("table"):
            yield (
                f"{key}={format_value(value)}: should be a mapping, "
                f"as in '{key}={{0:1e-4,100:1e-3}}'"
            )
        case "model_type":
            yield (
                f"{key}={format_value(value)}: is a section; set its keys one by one, "
                f"as {key}.KEY=VALUE"
            )
        case _:
            rule = rule_text(error)
            if "[key]" in error["loc"]:
                yield f"{key.removesuffix(f'.{path[-1]}')}: the key {format_value(value)} {rule}"
            elif key.startswith("cluster.env") and "=" in str(value):
                yield f"{key}={str(value).partition('=')[0]}=...: {rule}"  # it may be a secret
            elif key in keys_with(Key.UNQUOTED):
                yield f"{key}: {rule}"
            else:
                yield f"{key}={format_value(value)}: {rule}"


def _unknown_kind(group: str, section: Any) -> str:
    known = [kind for kind in kinds()[group] if kind != OWN]
    if group == "task":
        return f"task.{OWN}: is missing; name the task's class in its YAML file"
    if isinstance(section, dict) and "kind" not in section:
        return (
            f"{group}: your option's file does not say what it builds on; start it with "
            f"'defaults: [{default_option(group)}, _self_]', or another of the built-in options"
        )
    kind = format_value(section.get("kind") if isinstance(section, dict) else section)
    return f"{group}.kind={kind}: should be one of {', '.join(known)}"


def _unknown_key(key: str, values: Values, known: list[str]) -> str:
    group, _, rest = key.partition(".")
    name = rest.partition(".")[0]
    owners = [
        kind for kind, schema in kinds().get(group, {}).items() if name in schema.model_fields
    ]
    if owners and (chosen := kind_of(values[group])) not in owners:
        return f"{group}={chosen} has no such key; it belongs to {group}={' or '.join(owners)}"
    # Someone who types learning_rate=0.1 has the name right and the section wrong.
    word = key.rpartition(".")[2]
    same_name = [other for other in known if other.rpartition(".")[2] == SYNONYMS.get(word, word)]
    return (
        f"unknown key; did you mean {nearest(key, same_name or [*known, *kinds(), 'experiment'])}?"
    )
