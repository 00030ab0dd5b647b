"""Value overrides: parsed by Hydra, and applied here to plain dicts.

Hydra's own way stops at the first mistake, lets `+task.typo=1` through, and merges a new
schedule table into the old one. Here the schemas judge the keys, afterwards and all at once.
"""

import functools
import shlex
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import (
    Glob,
    IntervalSweep,
    Override,
    Quote,
    QuotedString,
    RangeSweep,
)
from hydra.errors import HydraException
from pydantic.fields import FieldInfo

from launcher.config.fields import Key
from launcher.config.inputs import is_path_key
from launcher.config.limits import MAX_LEVELS, bracket_levels, too_deep
from launcher.config.override_lines import key_of, parse_line
from launcher.config.schema import (
    OWN,
    has_mark,
    has_own_mark,
    keys_with,
    kind_of,
    kinds,
    marks_of,
    root_app,
    schema_of,
)
from launcher.config.typed_text import marked_in_arguments, value_of
from launcher.config.values import Values, is_under, leaves, map_leaves
from launcher.errors import InputError, Problem, nearest
from launcher.wording import first_line


def _keeps_text(key: str) -> bool:
    # A cluster's marks are not known before its option is read, so any of its keys may be text.
    is_text = key in (*keys_with(Key.TEXT), "task") or is_under(key, "cluster")
    return is_text or is_path_key(key) or has_mark(key, Key.ARGUMENT)


def parse(lines: Sequence[str], problems: list[str]) -> list[Override]:
    overrides = []
    for line in lines:
        if bracket_levels(line) > MAX_LEVELS:
            problems += too_deep(line.partition("=")[0][:60]).problems
            continue
        try:
            overrides.append(parse_line(line, _keeps_text(key_of(line))))
        except HydraException as error:
            key, equals, value = line.partition("=")
            quoted = shlex.quote(f'{key}="{value}"')
            advice = f"to pass the value as text, write {quoted}" if equals else "write key=value"
            if equals and "/" in key and "." in key.partition("/")[0]:
                table, _, entry = key.partition("/")[0].rpartition(".")
                advice = f"write such a key inside braces, as in '{table}={{{entry}/...:value}}'"
            reason = first_line(error)
            text = f"{line}: Hydra cannot read this override ({reason}); {advice}"
            problems.append(Problem(text, key_of(line)))
    return overrides


def lines_as_typed(words: Sequence[str]) -> dict[str, str]:
    """Maps each override as stock Hydra rewrites it for a job to the line that was typed."""
    originals: dict[str, str] = {}
    for typed in parse([word for word in words if _keeps_text(key_of(word))], []):
        key, line = typed.get_key_element(), str(typed.input_line)
        if typed.is_delete() or isinstance(typed.value(), Glob | IntervalSweep | RangeSweep):
            continue
        texts = typed.sweep_string_iterator() if typed.is_sweep_override() else None
        for text in texts or [typed.get_value_element_as_str()]:
            anew = f"{key}={parse_line(f'key={text}', False).get_value_element_as_str()}"
            if originals.setdefault(anew, f"{key}={text}") != f"{key}={text}":
                raise InputError(f"{line}: stock Hydra reads two of these as one; quote them")
    return originals


def as_text(value: str) -> str:
    """Quoted so that an override takes it as it is."""
    return QuotedString(value, Quote.single).with_quotes()


def apply(
    values: Values,
    overrides: Sequence[Override],
    problems: list[str],
    keeps_arguments: bool = False,
) -> None:
    """Apply value overrides in place.

    With `keeps_arguments`, a program's `model=big` keeps the `model.width` that is there.
    """
    setters: dict[str, Override] = {}  # each key that has been set, and the override that did it
    # A new target goes first, since it clears away the keys of the built-in option.
    for override in sorted(overrides, key=lambda each: not each.key_or_group.endswith(OWN)):
        key = override.key_or_group
        below = {
            inner: value_at(values, inner)
            for inner, setter in setters.items()
            if inner.startswith(f"{key}.") and setter.key_or_group != key
        }
        spared = _arguments_below(values, override) if keeps_arguments else {}
        try:
            _apply_one(values, override)
            for inner, value in spared.items():
                put(values, inner, value)
            for inner, value in below.items():
                _keep_earlier(values, inner, value, setters[inner], override)
        except ValueError as error:
            problems.append(Problem(f"{override.input_line}: {error}", key))
        if not override.is_delete():
            setters |= dict.fromkeys(given_keys([override]), override)
    choose_alternatives(values, given_keys(overrides))


def _arguments_below(values: Values, override: Override) -> Values:
    key = override.key_or_group
    section = value_at(values, key) if _is_single_argument(values, override) else None
    return dict(leaves(section, f"{key}.")) if isinstance(section, dict) else {}


def _is_single_argument(values: Values, override: Override) -> bool:
    is_single = isinstance(override.value(), str | int | float) and not override.is_delete()
    return is_single and _is_named_argument(values, override.key_or_group)


def put(values: Values, key: str, value: Any) -> None:
    node, name = _locate(values, key, create=True)
    node[name] = value


def value_at(values: Values, key: str) -> Any:
    """The value that an override of this key would replace, or `...` if there is none."""
    try:
        node, name = _locate(values, key, create=False)
        return node[name]
    except (ValueError, KeyError):
        return ...


def _keep_earlier(values: Values, key: str, value: Any, setter: Override, later: Override) -> None:
    """A later override of a whole section must not silently undo one of a key inside it."""
    now, section = value_at(values, key), later.key_or_group
    is_refined = now is not ... and not is_under(setter.key_or_group, section)
    # Deleting is no accident, but the results would go on showing a task's argument.
    is_turned_off = later.value() is None and not is_under(section, "task")
    if value is ... or now == value or is_refined or is_turned_off:
        return
    if not _is_single_argument(values, later):
        raise ValueError(f"would undo {setter.input_line}; leave one of them out")
    put(values, key, value)


def _apply_one(values: Values, override: Override) -> None:
    key = override.key_or_group
    if override.package is not None:
        raise ValueError(f"{key} is not a config group, so it takes no @package")
    if has_mark(key, Key.DERIVED):
        raise ValueError("is filled in by the launcher, from other keys; set those")
    node, name = _locate(values, key, create=not override.is_delete())
    if override.is_delete():
        if isinstance(node, dict) and name not in node:
            raise ValueError(f"there is no {key} to delete")
        present = map_leaves(lambda _, item: value_of(item), node[name])
        if override.value() not in (None, present):
            raise ValueError(f"{key} is {present}; leave the value out to delete it anyway")
        _delete(values, key, node, name)
        return
    group = key.removesuffix(f".{OWN}")
    if group != "task" and OWN in kinds().get(group, ()) and key != group and OWN not in node:
        _keep_shared_keys(node, group)
    elif _is_undeclared_argument(values, key) and not (
        override.is_add() or override.is_force_add()
    ):
        raise ValueError(_unknown_argument(values, key))
    assign(node, name, key, _typed_value(override))


def _locate(values: Values, key: str, create: bool) -> tuple[Any, Any]:
    """The dict or list that holds a key, and the key's name or index in it."""
    table = next((table for table in keys_with(Key.TABLE) if key.startswith(f"{table}.")), None)
    # A pattern in rate_factors has dots of its own.
    path = [*table.split("."), key[len(table) + 1 :]] if table else key.split(".")
    node: Any = values
    for depth, word in enumerate(path):
        name: Any = word
        if isinstance(node, dict) and _is_named_argument(values, ".".join(path[: depth + 1])):
            # A program may take both model=big and model.width=4. The second keeps its dots.
            rest = ".".join(path[depth:])
            if rest in node or not isinstance(node.get(word), dict | list | None):
                return node, rest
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
    is_entry = key.startswith(tuple(f"{table}." for table in keys_with(Key.TABLE))) or isinstance(
        node, list
    )
    if is_entry or _is_own_argument(values, group, key):
        del node[name]
    else:
        # Without the key, the schema's default would come back unasked.
        node[name] = {} if key in keys_with(Key.TABLE) and not key.endswith("table") else None


def assign(node: Any, name: Any, key: str, value: Any) -> None:
    old = node[name] if isinstance(node, list) else node.get(name)
    if isinstance(old, dict) and isinstance(value, dict) and key not in keys_with(Key.TABLE):
        for inner, item in value.items():
            assign(old, inner, f"{key}.{inner}", item)
    else:
        node[name] = value


def _typed_value(override: Override) -> Any:
    key, value = override.key_or_group, override.value()
    if isinstance(value, int | float) and (key in keys_with(Key.TEXT) or is_path_key(key)):
        # Read as a number, name=1.10 would become "1.1".
        return str(override.input_line).partition("=")[2].strip()
    return marked_in_arguments(value, key)


def _keep_shared_keys(section: Values, group: str) -> None:
    """Drop the keys that only the built-in option has, and the defaults that only it gives."""
    built_in, shared = schema_of(group, section), kinds()[group][OWN].model_fields
    for name, value in list(section.items()):
        if name not in shared:
            del section[name]
        elif built_in and value == built_in.model_fields[name].default:
            section[name] = shared[name].default if _is_alternative(shared[name]) else value


def _is_named_argument(values: Values, key: str) -> bool:
    """Whether a key lies in a mapping that is passed on to the user's program."""
    return key.count(".") > 1 and has_own_mark(values, key, Key.ARGUMENT)


def _is_own_argument(values: Values, group: str, key: str) -> bool:
    if _is_named_argument(values, key):
        return True
    if group not in kinds() or key == group or kind_of(values.get(group)) != OWN:
        return False
    return key.split(".")[1] not in {OWN, *kinds()[group][OWN].model_fields}


def _is_undeclared_argument(values: Values, key: str) -> bool:
    """Whether a key of a user's class is missing from its YAML file, which acts as its schema."""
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


def choose_alternatives(values: Values, given: set[str]) -> None:
    """Among keys that say the same thing, keep the typed one, or else that of a file.

    Two that are set in the same way both stay, and a check refuses them.
    """
    for name in dict.fromkeys(key.partition(".")[0] for key in keys_with(Key.ALTERNATIVE)):
        if not isinstance(section := values.get(name), dict):
            continue
        defaults = _defaults_of_alternatives(name, kind_of(section) if name in kinds() else "")
        present = [key for key in defaults if section.get(key) is not None]
        typed = [key for key in present if f"{name}.{key}" in given]
        chosen = typed or [key for key in present if section[key] != defaults[key]]
        if chosen:
            section.update({key: None for key in defaults if key not in chosen})


@functools.cache
def _defaults_of_alternatives(section: str, kind: str) -> Values:
    schema = (
        kinds()[section].get(kind) if kind else root_app().schema.model_fields[section].annotation
    )
    fields = schema.model_fields if schema else {}
    return {name: field.default for name, field in fields.items() if _is_alternative(field)}


def _is_alternative(field: FieldInfo) -> bool:
    return Key.ALTERNATIVE in marks_of(field)
