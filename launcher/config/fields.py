"""The building blocks of the schemas."""

import enum
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag
from pydantic_core import ErrorDetails

from launcher.config.values import format_value
from launcher.errors import Problem


class Key(enum.Flag):
    """What a key means beside its value, as in `Annotated[int, Key.RESUMABLE]`.

    A mark on a section holds for all the keys in it.
    """

    INCIDENTAL = enum.auto()  # cannot change a result, so it is no part of a run's identity
    RESUMABLE = enum.auto()  # a resume may change it
    EXTENDS = enum.auto()  # a finished run goes on when a resume changes it
    WHOLE_SWEEP = enum.auto()  # has one value for all the points of a sweep
    OF_THE_COMMAND = enum.auto()  # steers the command that is typed, and not the runs
    PATH = enum.auto()  # made absolute at launch
    PROGRAM = enum.auto()  # a command, which is made absolute if it is one word with a slash
    TEXT = enum.auto()  # stays text even if it looks like a number
    UNQUOTED = enum.auto()  # a problem does not repeat its value, which may hold a secret
    PER_OPTION = enum.auto()  # gets its default from the chosen option, not from config.yaml
    TABLE = enum.auto()  # a mapping that an override replaces whole
    ALTERNATIVE = enum.auto()  # one of its section's ways to say the same thing
    ARGUMENT = enum.auto()  # passed on to the user's program as typed; --adopt may change it
    COMMAND = enum.auto()  # a command line, in whose words secrets are looked for
    SHELL = enum.auto()  # lines for a shell, which may read a secret from its variable
    NO_SECRET = enum.auto()  # holds no secret, whatever its keys are called
    OVERLAY = enum.auto()  # holds changes to the rest of the config, under the same keys
    LAYOUT = enum.auto()  # spreads the work over devices, which never changes the answer
    DERIVED = enum.auto()  # filled in by the launcher, so an override may not set it
    PLANNED_ONCE = enum.auto()  # records how a run was planned, so a repeated command keeps it
    TRAINER_ONLY = enum.auto()  # other apps refuse it
    TRAINING_ONLY = enum.auto()  # inference does not read it
    FOR_VALIDATION = enum.auto()  # the validation after training may change it ...
    OF_THE_WEIGHTS = enum.auto()  # ... unless the trained weights or their process depend on it


class Settings(BaseModel):
    """One section of the config. A key's default and its docstring stand here, and nowhere else.

    A user's own option, or a config frozen by an older release, may therefore leave keys out.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        # A user's own arguments may be infinite, which a run's hash must not take for null.
        ser_json_inf_nan="constants",
        serialize_by_alias=True,
        # Only the whole config is validated, so the parts need no validators of their own.
        defer_build=True,
    )

    def differs_from_default(self, name: str) -> bool:
        return bool(getattr(self, name) != type(self).__pydantic_fields__[name].default)


class TargetSettings(Settings):
    """A section that names the user's own code. Keys beyond the schema are its arguments."""

    model_config = ConfigDict(extra="allow")

    target: Annotated[str, Key.OF_THE_WEIGHTS] = Field(alias="_target_", min_length=1)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @classmethod
    def freeze_text(cls, section: dict[str, Any]) -> None:
        """Store the text with which `Key.ARGUMENT` values were typed. See typed_text.py."""

    @classmethod
    def thaw_text(cls, section: dict[str, Any]) -> None:
        """The reverse of `freeze_text`, so that overrides replace a value and its text together."""


def invalid(key: str, value: Any, reason: str, *related: str) -> Problem:
    """The problem `key=value: reason`. `related` are the other keys that the check has read."""
    return Problem(f"{key}={format_value(value)}: {reason}", key, *related)


def unused(
    settings: Settings, section: str, names: list[str], reason: str, *causes: str
) -> Iterator[str]:
    """A problem for each of these keys that is set, although it does nothing for this reason.

    `causes` are the keys that the reason is about.
    """
    for name in names:
        if settings.differs_from_default(name) and getattr(settings, name) is not None:
            text = f"does nothing {reason}; change one of the two"
            yield invalid(f"{section}.{name}", getattr(settings, name), text, *causes)


def unused_without(
    settings: Settings, section: str, names: list[str], needed: str
) -> Iterator[str]:
    """As `unused`, for keys that need another setting, given as `key` or `key=value`."""
    return unused(settings, section, names, f"without {needed}", needed.partition("=")[0])


def one_of(settings: Settings, section: str, *names: str) -> Iterator[str]:
    """A problem if more than one of these keys is set."""
    given = {f"{section}.{name}": getattr(settings, name) for name in names}
    given = {key: value for key, value in given.items() if value is not None}
    if len(given) > 1:
        pairs = " and ".join(f"{key}={format_value(value)}" for key, value in given.items())
        yield Problem(f"{pairs}: are alternatives; keep one", *given)


def rule_text(error: ErrorDetails) -> str:
    """Pydantic's words, fit to follow a key and its value."""
    return error["msg"].removeprefix("Input ").removeprefix("Value error, ")


def _no_booleans(value: Any) -> Any:
    # Python counts True as 1, and YAML reads `on` and `yes` as True.
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _words(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


NUMBER = BeforeValidator(_no_booleans)

Count = Annotated[int, Field(ge=1, lt=2**31), NUMBER]
Index = Annotated[int, Field(ge=0, lt=2**31), NUMBER]
Positive = Annotated[float, Field(gt=0), NUMBER]
NonNegative = Annotated[float, Field(ge=0), NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), NUMBER]
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(listed)]
# A command: a list of words, or one line that is split as a shell would.
Words = Annotated[tuple[Text, ...], BeforeValidator(_words)]

# Telling the two shapes apart first gives one complaint about a bad value, not one for each shape.
SHAPE_TAGS = ("[one]", "[many]")
CountOrCounts = Annotated[
    Annotated[Count, Tag("[one]")] | Annotated[tuple[Index, ...], Tag("[many]")],
    Discriminator(lambda value: SHAPE_TAGS[isinstance(value, list | tuple)]),
]
Unit = Literal["step", "epoch"]
