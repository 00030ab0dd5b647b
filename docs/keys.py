"""Writes keys.md: the types come from the schemas, and the defaults and comments from conf/."""

import functools
import re
from pathlib import Path

from launcher.config.schema import OWN, kinds, root_app
from launcher.config.sources import built_in_conf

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
    options = kinds()[group].values() if group in kinds() else [root_app().schema]
    schemas = (json_schema(option) for option in options)
    found = ((find(each, rest if group in kinds() else key, each), each) for each in schemas)
    return next((described(node, schema) for node, schema in found if node is not None), "")


@functools.cache
def json_schema(settings):
    return settings.model_json_schema()


def rows(file, prefix):
    path = []
    for line in file.read_text().splitlines():
        if found := LINE.fullmatch(line):
            indent, name, default, comment = found.groups()
            path = [*path[: len(indent) // 2], name]
            if comment and name not in ("kind", OWN):
                kind = type_of([*prefix, *path])
                cells = (
                    f"`{'.'.join([*prefix, *path])}`",
                    kind,
                    f"`{default}`" * bool(default),
                    comment,
                )
                yield "| " + " | ".join(re.sub(r"([|*<])", r"\\\1", cell) for cell in cells) + " |"


def reference():
    conf = built_in_conf()
    lines = [
        "# Keys",
        "",
        "`python docs/keys.py` writes this page. An option lists only what it adds or changes.",
        "Counts and seeds must be below 2^31.",
    ]
    groups = [*kinds(), "task/model", "debug"]
    options = ((group, file) for group in groups for file in sorted(conf.glob(f"{group}/*.yaml")))
    for group, file in [("", conf / "config.yaml"), *options]:
        if found := list(rows(file, group.split("/") if group else [])):
            title = f"`{group}={file.stem}`" if group else "In every run"
            lines += [
                "",
                f"## {title}",
                "",
                "| Key | Takes | Default | Meaning |",
                "|---|---|---|---|",
                *found,
            ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(reference())
