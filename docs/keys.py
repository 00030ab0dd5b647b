"""Writes keys.md from the schemas, with the values and comments that the files in conf/ add."""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from pathlib import Path

from hydra.core.object_type import ObjectType

from launcher.config.defaults import base_schema, defaults_of
from launcher.config.fields import Settings
from launcher.config.schema import OWN, kinds, root_app, sections_in
from launcher.config.sections import log_schema
from launcher.config.sources import BuiltInFolder, built_in_conf
from launcher.config.values import format_value

CONF = BuiltInFolder("main", str(built_in_conf()))
REMARK = re.compile(r"# ([a-z_]+): (.*)")  # what an inherited key means under this option
LINE = re.compile(r"( *)([\w]+): *(.*?)(?:  # (.*))?")
WORDS = {"integer": "whole number", "string": "text", "boolean": "true or false", "array": "list"}
BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "ge": "from", "gt": "above"}
BOUNDS |= {"maximum": "to", "exclusiveMaximum": "below", "le": "to", "lt": "below"}


def described(node, schema):
    if "$ref" in node or node.get("type") == "object":
        return "mapping"
    if options := node.get("anyOf") or node.get("oneOf"):
        return " or ".join(
            described(each, schema) for each in options if each.get("type") != "null"
        )
    if "enum" in node or "const" in node:
        return ", ".join(map(str, node.get("enum") or [node["const"]]))
    # A field's own bound comes later in BOUNDS, and replaces its type's.
    limits = {word: node[name] for name, word in BOUNDS.items() if name in node}
    bounds = (f"{word} {limit:g}" for word, limit in limits.items() if limit < 2**31)
    words = " ".join([WORDS.get(node.get("type"), node.get("type", "")), *bounds]).strip()
    return re.sub(r"(?<=\d) below", ", below", words)


def find(node, path, schema):
    """The first schema that has this key."""
    if "$ref" in node:
        return find(schema["$defs"][node["$ref"].rpartition("/")[2]], path, schema)
    if not path:
        return node
    inner = node.get("properties", {}).get(path[0])
    found = (find(each, path, schema) for each in node.get("anyOf", node.get("oneOf", [])))
    return find(inner, path[1:], schema) if inner is not None else next(filter(None, found), None)


def type_of(key):
    """A group's keys are in the schemas of its options."""
    group, *rest = key
    sections = sections_in(root_app().schema.model_fields[group].annotation) if rest else []
    options = kinds()[group].values() if group in kinds() else sections
    schemas = map(json_schema, options or [root_app().schema])
    found = ((find(each, rest if options else key, each), each) for each in schemas)
    return next((described(node, schema) for node, schema in found if node is not None), "")


@functools.cache
def json_schema(settings):
    return settings.model_json_schema()


@functools.cache
def docstrings(settings):
    """The docstring under each field that this class itself declares."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(settings))).body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def meaning(schema, path):
    """A field that a subclass declares again keeps its docstring, unless it is given another."""
    name = next(name for name, x in schema.model_fields.items() if (x.alias or name) == path[0])
    if path[1:]:
        (section,) = sections_in(schema.model_fields[name].annotation)
        return meaning(section, path[1:])
    if description := schema.model_fields[name].description:  # a tracker's key has no source
        return description
    mro = (each for each in schema.__mro__ if each is not log_schema())
    classes = (each for each in mro if issubclass(each, Settings))
    declaring = (each for each in classes if name in inspect.get_annotations(each))
    return next((docstrings(each)[name] for each in declaring if name in docstrings(each)), "")


def described_keys(schema, values, path=()):
    """Each key's path, default and meaning. A section is listed if it has a meaning of its own."""
    for name, value in values.items():
        text = meaning(schema, [*path, name])
        if not (isinstance(value, dict) and value and is_section(schema, [*path, name])):
            yield (*path, name), value, text
            continue
        if text:
            yield (*path, name), ..., text
        yield from described_keys(schema, value, (*path, name))


def is_section(schema, path):
    sections = sections_in(schema.model_fields[path[0]].annotation)
    return is_section(sections[0], path[1:]) if path[1:] else bool(sections)


def listed_defaults(name, schema):
    """What all options of a group have is listed once, in the first table."""
    shared = {group: defaults_of(base_schema(group)) for group in kinds()}
    defaults, group = CONF.defaults_under(name), name.partition("/")[0]
    if name == "config.yaml":
        return defaults | shared
    is_option = schema and group in shared and issubclass(schema, base_schema(group))
    given = shared[group] if is_option else {}
    return {key: value for key, value in defaults.items() if given.get(key, ...) != value}


def keys_of_file(name):
    """The keys that a file brings: its schema's, and those that it sets or has a comment on."""
    text, _ = CONF.as_written(name)
    schema = root_app().schema if name == "config.yaml" else CONF.schema_of(name)
    defaults = listed_defaults(name, schema)
    keys = {path: rest for path, *rest in described_keys(schema, defaults)} if schema else {}
    path = ()
    for line in text.partition("\nhydra:")[0].splitlines():
        if found := LINE.fullmatch(line):
            indent, key, value, comment = found.groups()
            path = (*path[: len(indent) // 2], key)
            if comment and key not in ("kind", OWN):
                keys[path] = [value or ..., comment]
        elif schema and (found := REMARK.fullmatch(line)):
            keys[found[1],] = [defaults_of(schema)[found[1]], found[2]]
    return keys


def rows(name, prefix):
    for path, (default, text) in keys_of_file(name).items():
        shown = "" if default is ... else f"`{format_value(default)}`"
        cells = f"`{'.'.join([*prefix, *path])}`", type_of([*prefix, *path]), shown, text
        yield "| " + " | ".join(re.sub(r"([|*<])", r"\\\1", cell) for cell in cells) + " |"


def sections():
    """The title, file name and key prefix of each table."""
    yield "In every run", "config.yaml", []
    for group in [*kinds(), "task/model", "debug"]:
        options = CONF.list(group, ObjectType.CONFIG)
        for file in sorted(built_in_conf().glob(f"{group}/shared/*.yaml")):
            texts = {option: CONF.as_written(f"{group}/{option}.yaml")[0] for option in options}
            users = [option for option, text in texts.items() if f"shared/{file.stem}@" in text]
            title = "Shared by " + ", ".join(f"`{group}={option}`" for option in users)
            yield title, f"{group}/shared/{file.name}", [group]
        for option in options:
            if (built_in_conf() / group / f"{option}.yaml").exists():
                yield f"`{group}={option}`", f"{group}/{option}.yaml", group.split("/")


def reference():
    lines = [
        "# Keys",
        "",
        "`python docs/keys.py` writes this page. An option lists only what it adds or changes.",
        "Counts and seeds must be below 2^31.",
    ]
    for title, name, prefix in sections():
        if found := list(rows(name, prefix)):
            heading = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
            lines += ["", f"## {title}", "", *heading, *found]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(reference())
