"""Value overrides: parsed by Hydra, and applied here to plain dicts.

Hydra's own way stops at the first mistake, lets `+task.typo=1` through, and merges a new
schedule table into the old one. Here the schemas judge the keys, afterwards and all at once.
"""

import functools
import shlex
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from launcher.config.fields import Settings
from launcher.config.inputs import is_path_key
from launcher.config.layout import Staged
from launcher.config.limits import MOST_LEVELS, bracket_levels, too_deep
from launcher.config.schedule import Decay
from launcher.config.schema import KINDS, OWN, kind_of
from launcher.config.sections import BatchSettings, EvalSettings, TrainSettings
from launcher.config.values import Values, leaves, lookup
from launcher.errors import nearest
from launcher.wording import first_line

# Mappings that are one value: an override replaces them whole.
TABLES = (
    "schedule.table",
    "schedule.loss_scale.table",
    "optimizer.rate_factors",
    "task.parts.ties",
)

# Text that may look like a number.
NAMES = (
    "name",
    "preset",
    "debug.config",
    "task.init_from",
    "cluster.name",
    "cluster.account",
    "cluster.partition",
    "cluster.qos",
    "cluster.queue",
)

# Ways to say the same thing, with the schema that knows their defaults.
ALTERNATIVES: dict[str, tuple[type[Settings], list[str]]] = {
    "train": (TrainSettings, ["steps", "epochs"]),
    "eval": (EvalSettings, ["every_steps", "every_epochs"]),
    "execution_mode": (Staged, ["layers_per_stage", "stages"]),
    "batch": (BatchSettings, ["accumulation", "global_size"]),
    "schedule": (Decay, ["warmup_steps", "warmup_epochs", "warmup_fraction"]),
}

_parser = functools.cache(OverridesParser.create)


@functools.cache
def _parse_line(line: str) -> Override:
    return _parser().parse_override(line)


def parse(lines: Sequence[str], problems: list[str]) -> list[Override]:
    overrides = []
    for line in lines:
        if bracket_levels(line) > MOST_LEVELS:
            problems += too_deep(line.partition("=")[0][:60]).problems
            continue
        try:
            overrides.append(_parse_line(line))
        except HydraException as error:
            key, equals, value = line.partition("=")
            quoted = shlex.quote(f'{key}="{value}"')
            advice = f"to pass the value as text, write {quoted}" if equals else "write key=value"
            if equals and "/" in key and "." in key.partition("/")[0]:
                table, _, entry = key.partition("/")[0].rpartition(".")
                advice = f"write such a key inside braces, as in '{table}={{{entry}/...:value}}'"
            reason = first_line(error)
            problems.append(f"{line}: Hydra cannot read this override ({reason}); {advice}")
    return overrides


def as_text(value: str) -> str:
    """Quoted so that an override takes it as it is."""
    return QuotedString(value, Quote.single).with_quotes()


def apply(values: Values, overrides: Sequence[Override], problems: list[str]) -> None:
    # A new target goes first, since it clears away the keys of the built-in option.
    for override in sorted(overrides, key=lambda each: not each.key_or_group.endswith(OWN)):
        try:
            _apply_one(values, override)
        except ValueError as error:
            problems.append(f"{override.input_line}: {error}")
    settle_alternatives(values, given_keys(overrides))


def _apply_one(values: Values, override: Override) -> None:
    key = override.key_or_group
    if override.package is not None:
        raise ValueError(f"{key} is not a config group, so it takes no @package")
    node, name = _locate(values, key, create=not override.is_delete())
    if override.is_delete():
        if isinstance(node, dict) and name not in node:
            raise ValueError(f"there is no {key} to delete")
        if override.value() not in (None, node[name]):
            raise ValueError(f"{key} is {node[name]}; leave the value out to delete it anyway")
        _delete(values, key, node, name)
        return
    if key in (f"optimizer.{OWN}", f"schedule.{OWN}") and OWN not in node:
        _keep_shared_keys(node, group=key.partition(".")[0])
    elif _is_a_stranger_to_own_code(values, key) and not (
        override.is_add() or override.is_force_add()
    ):
        raise ValueError(_unknown_argument(values, key))
    assign(node, name, key, _typed_value(override))


def _locate(values: Values, key: str, create: bool) -> tuple[Any, Any]:
    """The dict or list that holds a key, and the key's name or index in it."""
    table = next((table for table in TABLES if key.startswith(f"{table}.")), None)
    # A pattern in rate_factors has dots of its own.
    path = [*table.split("."), key[len(table) + 1 :]] if table else key.split(".")
    node: Any = values
    for depth, word in enumerate(path):
        name: Any = word
        if isinstance(node, list):
            if not word.isdecimal() or int(word) >= len(node):
                raise ValueError(f"{'.'.join(path[:depth])} is a list of {len(node)}, from 0")
            name = int(word)
        elif not isinstance(node, dict):
            raise ValueError(f"{'.'.join(path[:depth])} is a single value and has no {word}")
        elif word.isdecimal() and word not in node:
            name = int(word)
        if depth == len(path) - 1:
            break
        if isinstance(node, dict) and node.get(name) is None:
            if not create:
                raise ValueError(f"there is no {key} to delete")
            node[name] = {}
        node = node[name]
    return node, name


def _delete(values: Values, key: str, node: Any, name: Any) -> None:
    group = key.partition(".")[0]
    is_entry = key.startswith(tuple(f"{table}." for table in TABLES)) or isinstance(node, list)
    if is_entry or _is_own_argument(values, group, key):
        del node[name]
    else:
        # Without the key, the schema's default would come back unasked.
        node[name] = {} if key in TABLES and not key.endswith("table") else None


def assign(node: Any, name: Any, key: str, value: Any) -> None:
    old = node[name] if isinstance(node, list) else node.get(name)
    if isinstance(old, dict) and isinstance(value, dict) and key not in TABLES:
        for inner, item in value.items():
            assign(old, inner, f"{key}.{inner}", item)
    else:
        node[name] = value


def _typed_value(override: Override) -> Any:
    key, value = override.key_or_group, override.value()
    if isinstance(value, int | float) and (key in NAMES or is_path_key(key)):
        # Read as a number, name=1.10 would become "1.1".
        return str(override.input_line).partition("=")[2].strip()
    return value


def _keep_shared_keys(section: Values, group: str) -> None:
    shared = KINDS[group][OWN].model_fields
    for name in set(section) - set(shared):
        del section[name]
    if section.get("warmup_fraction") == Decay.model_fields["warmup_fraction"].default:
        section["warmup_fraction"] = None


def _is_own_argument(values: Values, group: str, key: str) -> bool:
    if key.startswith("task.args.") and kind_of(values.get("task")) == "script":
        return True
    if group not in KINDS or key == group or kind_of(values.get(group)) != OWN:
        return False
    return key.split(".")[1] not in {OWN, *KINDS[group][OWN].model_fields}


def _is_a_stranger_to_own_code(values: Values, key: str) -> bool:
    """No schema knows the arguments of a user's class, so its YAML file stands in for one."""
    group, _, _ = key.partition(".")
    if not _is_own_argument(values, group, key) or kind_of(values[group]) != OWN:
        return False
    node, name = _locate(values, key, create=True)
    return isinstance(node, dict) and name not in node


def _unknown_argument(values: Values, key: str) -> str:
    known = nearest(key, (name for name, value in leaves(values) if value != {}))
    return f"unknown key; did you mean {known}? To pass a new argument, write +{key}"


def given_keys(overrides: Sequence[Override]) -> set[str]:
    given = {override.key_or_group: override.value() for override in overrides}
    return {key for key, _ in leaves(given)}


def settle_alternatives(values: Values, given: set[str]) -> None:
    """The command line beats a file, and a file beats the default. Equals are left to clash."""
    for name, (schema, keys) in ALTERNATIVES.items():
        defaults = {key: schema.model_fields[key].default for key in keys}
        section = lookup(values, name)
        if not isinstance(section, dict):
            continue
        present = [key for key in defaults if section.get(key) is not None]
        typed = [key for key in present if f"{name}.{key}" in given]
        chosen = typed or [key for key in present if section[key] != defaults[key]]
        if chosen:
            section.update({key: None for key in defaults if key not in chosen})
