"""Schemas of the `task` group: what all tasks share."""

from typing import Annotated, Any, ClassVar, Literal

from launcher.config.fields import (
    Count,
    Key,
    Settings,
    TargetSettings,
    Text,
    Texts,
)

# The name of the stack of like blocks, among a task's parts and parameters.
LAYERS = "layers"


class Parts(Settings):
    """How a task runs layer by layer. It stands in YAML so that planning imports no task."""

    before: Texts
    after: Texts
    ties: Annotated[dict[Text, Text], Key.TABLE] = {}


class TaskSettings(TargetSettings):
    """The keys that the launcher reads itself. The task's class is given all the others."""

    TARGET: ClassVar[str | None] = None  # the `_target_` that has this schema, if only one has

    data: Annotated[Literal["files", "generated", "synthetic"], Key.TRAINER_ONLY] = "files"
    generated_examples: Annotated[Count, Key.TRAINER_ONLY] = 1024
    frozen: Annotated[Texts, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS | Key.TRAINING_ONLY] = ()
    passthrough: Annotated[Texts, Key.TRAINER_ONLY] = ()
    parts: Annotated[Parts | None, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = None
    init_from: Annotated[Text | None, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS | Key.TEXT] = None
    init_except: Annotated[Texts, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = ()

    @property
    def lacks_files(self) -> bool:
        """Whether generated data has to stand in, because no files are named."""
        return False

    @property
    def sliceable(self) -> dict[str, str]:
        """The pieces that `Task.sliced_methods` can cut, each with the key that has its size."""
        return {}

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
