"""The building blocks of the schemas."""

import shlex
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag
from pydantic_core import ErrorDetails


class Settings(BaseModel):
    """One section of the config. Its defaults repeat those in conf/, and a test compares them.

    They stand here too so that a user's own option, or a config frozen by an older release,
    may leave keys out.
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
        return bool(getattr(self, name) != type(self).model_fields[name].default)


class TargetSettings(Settings):
    """A section that names the user's own code. Keys beyond the schema are its arguments."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(alias="_target_", min_length=1)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def broken_rule(error: ErrorDetails) -> str:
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
