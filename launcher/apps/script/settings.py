"""The keys of `task=script`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from launcher.config.fields import (
    Key,
    Positive,
    Text,
    Words,
)
from launcher.config.task import TaskSettings
from launcher.config.typed_text import AS_TYPED
from launcher.config.values import leaves


class ScriptSettings(TaskSettings):
    model_config = ConfigDict(extra="forbid")

    TARGET = "script"

    command: Annotated[Words, Field(min_length=1), Key.ARGUMENT | Key.EXTENDS]
    """A list of words, or one line that is split as a shell would; no shell runs it."""
    args: Annotated[dict[Text, Any], Key.ARGUMENT | Key.EXTENDS] = {}
    """Free-form, such as task.args.lr=0.1; they follow the command."""
    args_as_typed: Annotated[dict[Text, Text], Key.RESUMABLE] = {}
    """Filled in by the launcher: the text of arguments such as 1e-3, which is passed as it
    stands."""
    arg_style: Literal["flags", "hydra"] = "flags"
    """flags gives --lr=0.1, and hydra gives lr=0.1."""
    grace_seconds: Annotated[Positive, Key.RESUMABLE] = 60.0
    """The time from SIGTERM to SIGKILL when the run is stopped."""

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
