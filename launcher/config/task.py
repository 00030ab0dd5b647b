"""Schemas of the `task` group: what all tasks share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from launcher.config.fields import (
    Count,
    Index,
    Key,
    Settings,
    TargetSettings,
    Text,
    Texts,
)
from launcher.config.values import Values

# The name of the stack of like blocks, among a task's parts and parameters.
LAYERS = "layers"

FloatType = Literal["float32", "bfloat16", "float16"]
# Pattern to type.
FloatTypes = Annotated[
    dict[Text, FloatType], Key.TABLE | Key.NO_SECRET | Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS
]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int) else value


class Parts(Settings):
    """How a task runs layer by layer. It is a setting so that planning imports no model."""

    before: Texts
    """Run ahead of the stack of layers, in this order."""
    after: Texts
    """Run behind the stack of layers."""
    ties: Annotated[dict[Text, Text], Key.TABLE] = {}
    """Each part that also reads the weights of another, with that other."""


class SkipPadding(Settings):
    """Where the examples of a user's task are padded, for a model that ignores the padding."""

    length: Text
    """The field that holds an example's length without its padding."""
    axes: Annotated[dict[Text, Annotated[tuple[Index, ...], BeforeValidator(_as_list)]], Key.TABLE]
    """The padded axis of each padded field, or a list of them, as in {tokens: 0, mask: [0, 1]}."""


@dataclass(frozen=True)
class Padding:
    """Where a task's examples have padding that `execution_mode.length_buckets` may cut off."""

    length_field: str  # holds an example's length without its padding
    axes: Mapping[str, Sequence[int]]  # of each field, those that are padded at their end
    full_length: int | None = None  # unless only an example can tell
    needs: str | None = None  # a setting that is missing, without which the model reads it


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    flops: float  # of training on one example, with its padding
    positions: int | None = None  # of one example, for a model of sequences


class TaskSettings(TargetSettings):
    """The keys that the launcher reads itself. The task's class is given all the others."""

    TARGET: ClassVar[str | None] = None  # the `_target_` that has this schema, if only one has
    # Whether it runs another program, which may print any secret that it finds in its variables.
    STARTS_A_PROGRAM: ClassVar[bool] = False

    data: Annotated[Literal["files", "generated", "synthetic"], Key.TRAINER_ONLY] = "files"
    """files, generated (random, made on the host) or synthetic (one batch, kept on the device)."""
    generated_examples: Annotated[Count, Key.TRAINER_ONLY] = 1024
    """The length of an epoch of generated or synthetic data."""
    frozen: Annotated[Texts, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS | Key.TRAINING_ONLY] = ()
    """Patterns of parameters that are not trained, such as "layers.0.*"."""
    trained: Annotated[Texts, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS | Key.TRAINING_ONLY] = ()
    """Patterns of the only parameters that are trained; empty trains all but the frozen."""
    param_dtypes: FloatTypes = {}
    """Pattern to the type in which frozen parameters are stored, such as {base.*: bfloat16}."""
    compute_dtypes: FloatTypes = {}
    """Pattern to the type in which the model sees a parameter, in place of precision."""
    group_size: Annotated[Count | None, Key.TRAINER_ONLY] = None
    """How many examples a BatchTask sees together; null is the global batch."""
    is_batch_task: Annotated[bool, Key.TRAINER_ONLY | Key.DERIVED] = False
    """Filled in by the launcher, if the class is a BatchTask."""
    data_shards: Annotated[Count | None, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = None
    """How many shards a stream is read in; null is 1. The hosts that read must divide it."""
    passthrough: Annotated[Texts, Key.TRAINER_ONLY] = ()
    """Fields that stay on the host and are handed to score(), such as strings."""
    parts: Annotated[Parts | None, Key.NO_SECRET | Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = None
    """What runs before and after a stack of like layers; see docs/tasks.md."""
    skip_padding: Annotated[SkipPadding | None, Key.NO_SECRET | Key.TRAINER_ONLY] = None
    """Your own task's padding, which training may then cut off; see docs/tasks.md."""
    init_from: Annotated[Text | None, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS | Key.TEXT] = None
    """Initial weights: a Hugging Face name or folder, a run, or an ONNX or TensorFlow
    checkpoint."""
    init_except: Annotated[Texts, Key.TRAINER_ONLY | Key.OF_THE_WEIGHTS] = ()
    """Patterns of parameters that start fresh all the same."""

    @classmethod
    def complete(cls, task: Values, chosen: Collection[str], is_source_there: bool) -> list[str]:
        """Fill in the values that a new run takes from its files, and return notes on that.

        `task` is not validated yet. The `chosen` keys were set by the user, and are left alone.
        `is_source_there` is false if `init_from` is missing or has been refused.
        """
        return []

    def problems(self, is_inference: bool) -> Iterator[str]:
        """The broken rules among those that span several of the task's own keys."""
        return iter(())

    def data_notes(self, is_inference: bool) -> Iterator[str]:
        """What `plan` should say about the task's data, unless that is generated."""
        return iter(())

    @property
    def title(self) -> str | None:
        """What to call its runs' folders, if not after the task."""
        return None

    @property
    def skippable_padding(self) -> Padding | None:
        own = self.skip_padding
        return Padding(own.length, own.axes) if own else None

    @property
    def lacks_files(self) -> bool:
        """Whether generated data has to stand in, because no files are named."""
        return False

    @property
    def sliceable(self) -> dict[str, str]:
        """The pieces that `Task.sliced_methods` can cut, each with the key that has its size."""
        return {}

    @property
    def heads(self) -> dict[str, int]:
        """The numbers of attention heads, by key, which `execution_mode.tensor` has to divide."""
        return {}

    @property
    def parameter_counts(self) -> tuple[int, int] | None:
        """About how many there are in all and in the stack of layers, if the keys tell."""
        return None

    @property
    def size_estimate(self) -> ModelSize | None:
        """What the automatic layout goes by, if the keys tell. Else the launch measures it."""
        return None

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
