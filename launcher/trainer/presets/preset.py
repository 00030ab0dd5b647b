"""A preset in our terms, and the tables of upstream's options from which one is made."""

import difflib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from launcher.config.fields import NUMBER, rule_text
from launcher.errors import refuse

Whole = Annotated[int, NUMBER]
Real = Annotated[float, Field(allow_inf_nan=False), NUMBER]
KINDS = {int: Whole, float: Real, bool: bool, str: str}
# Spellings that upstream never read.
MISSPELLINGS = ("aggregate_epochs_over_steps", "ff_size", "dtype")

Options = dict[str, Any]


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Option:
    """One of upstream's options. `convert` gives `key` its value, or else `translate` does."""

    default: Any
    key: str | None
    convert: Callable[[Any], Any] | None = _unchanged
    kind: Any = None  # the type of its values, if the default does not tell
    no_effect: str | None = None  # why it does nothing in a preset

    def parse(self, value: Any) -> Any:
        if value is None:
            return self.default
        return TypeAdapter(self.kind or KINDS[type(self.default)]).validate_python(value)


def custom(default: Any, key: str, kind: Any = None) -> Option:
    return Option(default, key, None, kind)


def no_effect(reason: str, default: Any = None, key: str | None = None) -> Option:
    return Option(default, key, None, Any, reason)


def one_of(*words: str) -> Any:
    """Any of these words, in any letter case."""
    spellings = {word.lower(): word for word in words}
    literal: Any = Literal
    return Annotated[
        literal[words], BeforeValidator(lambda x: spellings.get(str(x).strip().lower(), x))
    ]


def choice(default: str | None, key: str, values: Mapping[str, Any]) -> Option:
    return Option(default, key, values.get, one_of(*values))


@dataclass
class Preset:
    choices: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key
    sources: dict[str, list[str]] = field(default_factory=dict)  # the file's own names for a key
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def fill(self, table: Mapping[str, Option], given: Options) -> Options:
        """Set the keys that follow from one option each. Returns all options, defaults included."""
        options = {name: given.get(name, option.default) for name, option in table.items()}
        for name, option in table.items():
            if option.key and option.convert and options[name] is not None:
                self.values[option.key] = option.convert(options[name])
            if option.key and name in given and options[name] != option.default:
                self.sources.setdefault(option.key, []).append(name)
        if folders := self.sources.pop("output_dir", None):
            self.notes.append(f"preset: the run's folder takes the place of {', '.join(folders)}")
        return options


def read_options(
    content: Options, table: Mapping[str, Option], spellings: Mapping[str, str], warnings: list[str]
) -> Options:
    """The file's options, checked and under the table's names. `spellings` has their other ones."""
    given: Options = {}
    problems = []
    for written, value in content.items():
        tidy = written.strip().lower().replace("-", "_")
        name, text = spellings.get(tidy, tidy), f"{written}={json.dumps(value)[:80]}"
        if name not in table:
            alike = difflib.get_close_matches(tidy, table, 1)
            advice = f"did you mean {alike[0]}?" if alike else "remove it"
            problems.append(f"{text}: is no known option; {advice}")
            continue
        option = table[name]
        try:
            value = option.parse(value)
        except ValidationError as error:
            rule = rule_text(error.errors()[0])
            problems.append(f"{text}: {rule}")
            continue
        if given.setdefault(name, value) != value:
            problems.append(f"{text}: contradicts another spelling of {name}; keep one")
        if written != tidy or tidy in MISSPELLINGS:
            warnings.append(f"preset: {written} is misspelt, and is read as {name}")
        if option.no_effect and value != option.default:
            warnings.append(f"preset: {written} has no effect: {option.no_effect}")
    refuse(problems)
    return given
