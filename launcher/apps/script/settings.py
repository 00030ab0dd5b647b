"""The keys of `task=script`."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from launcher.apps.program.spec import ProgramSettings
from launcher.config.fields import Key, Text, Words
from launcher.config.typed_text import (
    Bare,
    is_marked,
    mark,
    means_the_number,
    text_of,
    value_of,
)
from launcher.config.values import Values, leaves, map_leaves

AS_TYPED = "args_as_typed"


class ScriptSettings(ProgramSettings):
    TARGET = "script"

    command: Annotated[Words, Field(min_length=1), Key.COMMAND | Key.ARGUMENT | Key.EXTENDS]
    """A list of words, or one line that is split as a shell would; no shell runs it."""
    args: Annotated[dict[Text, Any], Key.ARGUMENT | Key.EXTENDS] = {}
    """Free-form, such as task.args.lr=0.1; they follow the command."""
    args_as_typed: Annotated[dict[Text, Text], Key.RESUMABLE | Key.NO_SECRET | Key.DERIVED] = {}
    """Filled in by the launcher: the text of arguments such as 1e-3, which is passed as it
    stands."""
    arg_style: Literal["flags", "hydra"] = "flags"
    """flags gives --lr=0.1, and hydra gives lr=0.1."""

    @model_serializer(mode="wrap", when_used="json")
    def _as_hashed(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """1e-3 and 0.001 make one run. Only to a Hydra program do 1.10 and '1.10' differ."""
        values = serialize(self)
        texts = values.pop(AS_TYPED, {})
        if self.arg_style == "hydra":
            args = leaves(self.args, into_lists=True)
            if bare := {key: value for key, value in args if texts.get(key, ...) == value}:
                values[AS_TYPED] = bare
        return values

    @classmethod
    def freeze_text(cls, section: Values) -> None:
        """`args` gets the values, and `args_as_typed` the text of each that is passed bare."""
        texts = {}

        def argument(key: str, item: Any) -> Any:
            text, value = text_of(item), value_of(item)
            if not (is_marked(item) or (isinstance(value, float) and math.isnan(value))):
                return value
            texts[key] = text
            return value if means_the_number(text, value) else text

        def word(_: str, item: Any) -> Any:
            if isinstance(item, bool):
                return json.dumps(item)
            return text_of(item) if is_marked(item) else value_of(item)

        for name, convert in {"args": argument, "command": word}.items():
            if name in section:
                section[name] = map_leaves(convert, section[name])
        if texts:
            section[AS_TYPED] = texts

    @classmethod
    def thaw_text(cls, section: Values) -> None:
        texts = section.get(AS_TYPED)
        if texts and isinstance(texts, dict) and isinstance(section.get("args"), dict):
            section[AS_TYPED] = {}
            section["args"] = map_leaves(
                lambda key, item: mark(texts[key], item) if _fits(texts.get(key), item) else item,
                section["args"],
            )


def as_typed(args: Values, texts: Mapping[str, str]) -> Values:
    """The arguments, with `Bare` text in place of each value that has its text stored."""
    return map_leaves(lambda key, x: Bare(texts[key]) if _fits(texts.get(key), x) else x, args)


def _fits(text: Any, value: Any) -> bool:
    """In a config that was edited by hand, a value wins over the text that it once had."""
    if not isinstance(text, str) or not isinstance(value, int | float | str):
        return False
    return text == value or (means_the_number(text, value) and float(text) == float(value))
