"""Schemas of the `task` group: what all tasks share, and `script`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from launcher.config.fields import (
    Count,
    Positive,
    Settings,
    TargetSettings,
    Text,
    Texts,
    Words,
)
from launcher.config.typed_text import AS_TYPED
from launcher.config.values import leaves

# The name of the stack of like blocks, among a task's parts and parameters.
LAYERS = "layers"


class Parts(Settings):
    """How a task runs layer by layer. It stands in YAML so that planning imports no task."""

    before: Texts
    after: Texts
    ties: dict[Text, Text] = {}


class TaskSettings(TargetSettings):
    """The keys that the launcher reads itself. The task's class is given all the others."""

    data: Literal["files", "generated", "synthetic"] = "files"
    generated_examples: Count = 1024
    frozen: Texts = ()
    passthrough: Texts = ()
    parts: Parts | None = None
    init_from: Text | None = None
    init_except: Texts = ()

    @property
    def lacks_files(self) -> bool:
        """Whether generated data has to stand in, because no files are named."""
        return False

    @property
    def is_generated(self) -> bool:
        return self.data != "files" or self.lacks_files

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(TaskSettings.model_fields))

    @property
    def num_layers(self) -> Any:
        model = self.arguments.get("model")
        return model.get("num_layers") if isinstance(model, dict) else None


class BuiltInTask(TaskSettings):
    model_config = ConfigDict(extra="forbid")

    train_files: Texts | None = None
    eval_files: Texts | None = None

    @property
    def lacks_files(self) -> bool:
        return self.data == "files" and not (self.train_files or self.eval_files)


class ScriptSettings(TaskSettings):
    model_config = ConfigDict(extra="forbid")

    command: Annotated[Words, Field(min_length=1)]
    args: dict[Text, Any] = {}
    args_as_typed: dict[Text, Text] = {}
    arg_style: Literal["flags", "hydra"] = "flags"
    grace_seconds: Positive = 60.0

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
