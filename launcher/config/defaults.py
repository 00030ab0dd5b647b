"""The schemas' defaults, as the values that the files in conf/ start from.

A default is written once, on its field. A built-in file holds only what differs, and the rest is
put under it when Hydra reads it. So an option has all its keys at its own place in a defaults
list, for interpolations, for stock Hydra and for a user's file that builds on it.
"""

import pkgutil
from collections.abc import Iterable
from typing import Any

from omegaconf import MISSING
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from launcher import plugins
from launcher.config.fields import Key, Settings
from launcher.config.schema import OWN, has_mark, kinds, root_app, schema_of
from launcher.config.values import Values


def defaults_of(schema: type[Settings]) -> Values:
    """Each key with its default as plain values, or with `???` if it has none."""
    return {
        field.alias or name: MISSING
        if field.is_required()
        else _plain(field.get_default(call_default_factory=True))
        for name, field in schema.model_fields.items()
        if (field.alias or name) not in ("kind", OWN)
    }


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {field.alias or name: _plain(getattr(value, name)) for name, field in fields.items()}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, float) else to_jsonable_python(value)


def base_schema(group: str) -> type[Settings]:
    """The schema of the keys that all options of a group share."""
    schema = root_app().schema.model_fields[group].annotation
    assert issubclass(schema, Settings)
    return schema


def shared_defaults(group: str) -> Values:
    """The defaults that conf/config.yaml gives to all options of a group."""
    defaults = defaults_of(base_schema(group))
    return {key: x for key, x in defaults.items() if not has_mark(f"{group}.{key}", Key.PER_OPTION)}


def top_level_defaults() -> Values:
    """The defaults of conf/config.yaml: all that is in no group, and what options share."""
    return defaults_of(root_app().schema) | {group: shared_defaults(group) for group in kinds()}


def plugin_options(group: str) -> Iterable[str]:
    """The options of a group that entry points add, and that need no file."""
    return plugins.entry_points(plugins.CLUSTERS) if group == "cluster" else ()


def schema_of_file(group: str, content: Values, header: str | None) -> type[Settings] | None:
    """The class that a `# @schema` line names, or else that of the file's kind, if it has one."""
    return pkgutil.resolve_name(header) if header else schema_of(group, content)


def over(defaults: Values, content: Values) -> Values:
    """A file's content, section by section, on top of the defaults."""
    merged = {key: content[key] for key in ("defaults", "kind", OWN) if key in content} | defaults
    for key, value in content.items():
        is_section = isinstance(value, dict) and isinstance(defaults.get(key), dict)
        merged[key] = over(defaults[key], value) if is_section else value
    return merged
