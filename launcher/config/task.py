"""Schemas of the `task` group."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from launcher.config.fields import (
    BelowOne,
    Count,
    Positive,
    Settings,
    TargetSettings,
    Text,
    Texts,
    Words,
)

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

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(TaskSettings.model_fields))

    @property
    def num_layers(self) -> Any:
        model = self.arguments.get("model")
        return model.get("num_layers") if isinstance(model, dict) else None


class BertModelSettings(Settings):
    num_layers: Count = 2
    hidden_size: Count = 128
    num_heads: Count = 2
    ff_size: Count | None = None
    vocab_size: Annotated[Count, Field(ge=16)] | None = None
    max_positions: Count = 512
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne = 0.1
    layer_norm_eps: Positive = 1e-12
    init_std: Positive = 0.02


class BertPretrainingSettings(TaskSettings):
    model_config = ConfigDict(extra="forbid")

    parts: Parts = Parts.model_construct(
        before=("word_embedding", "input_embedding"),
        after=("mlm_transform", "mlm_head", "nsp_head"),
        ties={"mlm_head": "word_embedding"},
    )
    model: BertModelSettings = BertModelSettings.model_construct()
    train_files: Texts | None = None
    eval_files: Texts | None = None
    held_out_fraction: BelowOne = 0.05
    vocab_file: Text | None = None
    lowercase: bool = True
    sequence_length: Annotated[Count, Field(ge=8)] = 64
    mask_fraction: Annotated[Positive, Field(le=1)] = 0.15


class ScriptSettings(TaskSettings):
    model_config = ConfigDict(extra="forbid")

    command: Annotated[Words, Field(min_length=1)]
    args: dict[Text, Any] = {}
    arg_style: Literal["flags", "hydra"] = "flags"
    grace_seconds: Positive = 60.0
