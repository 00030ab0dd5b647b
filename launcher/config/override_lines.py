"""Single lines of Hydra's override grammar: parsing them, and taking their secrets out."""

import dataclasses
import functools
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import (
    CommonTokenStream,
    InputStream,
    create_functions,
)
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from launcher.config.app_lines import APP_CONFIG, as_typed, is_app_line
from launcher.config.hiding import HINTS, Hider
from launcher.config.limits import MAX_LEVELS, bracket_levels
from launcher.config.secrets import REFERENCE, as_from_variables, is_secret_name
from launcher.config.typed_text import Bare, TypedFloat, TypedInt, TypedNumber
from launcher.config.values import format_value, map_leaves

_functions = functools.cache(create_functions)


class _TextKeepingVisitor(HydraOverrideVisitor):
    def visitPrimitive(self, ctx: Any) -> Any:
        value, text = super().visitPrimitive(ctx), ctx.getText().strip()
        if type(value) not in (int, float) or str(value) == text:
            return value
        return (TypedInt(value) if isinstance(value, int) else TypedFloat(text)).typed_as(text)

    def visitDictKey(self, ctx: Any) -> Any:
        key = self.visitPrimitive(ctx)
        return key.text if isinstance(key, TypedNumber) else key


@functools.cache
def parse_line(line: str, keeps_text: bool) -> Override:
    """Parse one override. Hydra's own parser does the same, but takes no other visitor."""
    if is_app_line(line):  # a group's name, as in model/size, could not follow the prefix
        typed = parse_line(as_typed(line), keeps_text)
        key = f"{APP_CONFIG}.{typed.key_or_group}"
        return dataclasses.replace(typed, key_or_group=key, input_line=line)
    lexer = OverrideLexer(InputStream(line))
    parser = OverrideParser(CommonTokenStream(lexer))
    for recognizer in (lexer, parser):
        recognizer.removeErrorListeners()
        recognizer.addErrorListener(HydraErrorListener())
    visitor = _TextKeepingVisitor if keeps_text else HydraOverrideVisitor
    override = visitor(_functions()).visit(parser.override())
    override.input_line = line
    return override


def key_of(line: str) -> str:
    return line.partition("=")[0].strip().lstrip("+~")


def override_value(value: Any) -> str:
    """A value as it is written in an override. Its text stays text."""
    if isinstance(value, list):
        return "[" + ",".join(map(override_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{override_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Bare) or not isinstance(value, str):
        return format_value(value)
    # In Hydra's grammar a backslash is special only before a quote, and in OmegaConf's before ${.
    text = re.sub(r"(\\*)\$\{(?!secret:\w+\})", r"\1\1\\${", value)
    text = as_from_variables(re.sub(r"(\\+)(?=\$\{secret:\w+\})", r"\1\1", text))
    text = re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + found[2].replace("'", "\\'"), text)
    return f"'{text}'"


def without_secrets(line: str, source: str = "") -> str:
    """Move an override's secrets into the environment, and leave references in the line.

    The values of a sweep are numbered, so that its points stay apart.
    """
    prefix, equals, text = line.partition("=")
    if not (equals and HINTS.search(line)) or line.startswith("-"):
        return line
    key = key_of(line)
    if (override := _parsed(line)) is None:
        # A password need not keep to the grammar. Any other line is refused, and then quoted.
        hider = Hider(source)
        hidden = hider.in_value(text, key) if is_secret_name(key) else hider.in_text(text, key)
        return f"{prefix}={hidden}"
    sweep = override.value()
    if not override.is_sweep_override():
        hidden = Hider(source).in_value(sweep, key)
        return line if repr(hidden) == repr(sweep) else f"{prefix}={_as_element(hidden)}"
    if not isinstance(sweep, ChoiceSweep):
        return line
    values = [dataclasses.replace(override, _value=each).value() for each in sweep.list]
    hidden = [Hider(source, f"_{n}").in_value(each, key) for n, each in enumerate(values, 1)]
    if repr(hidden) == repr(values):
        return line
    return f"{prefix}={'choice({})'.format(','.join(map(_as_element, hidden)))}"


def _parsed(line: str) -> Override | None:
    try:
        return parse_line(line, True) if bracket_levels(line) <= MAX_LEVELS else None
    except HydraException:
        return None


def _as_element(value: Any) -> str:
    def quoted(_: str, item: Any) -> Any:
        is_text = isinstance(item, str) and not REFERENCE.fullmatch(item)
        return QuotedString(item, Quote.single) if is_text else item

    def formatted(item: Any) -> str:
        if isinstance(item, dict):
            pairs = (f"{_format_as_hydra(name)}:{formatted(x)}" for name, x in item.items())
            return "{" + ",".join(pairs) + "}"
        if isinstance(item, list):
            return "[" + ",".join(map(formatted, item)) + "]"
        return item if isinstance(item, str) else _format_as_hydra(item)

    return formatted(map_leaves(quoted, value))


_format_as_hydra = Override._get_value_element_as_str
