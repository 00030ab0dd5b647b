"""The keys, checks and notes that the tasks built on BERT share."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from launcher.config import pretrained
from launcher.config.fields import (
    BelowOne,
    Count,
    Key,
    NonNegative,
    Positive,
    Settings,
    Text,
    unused,
)
from launcher.config.task import Padding
from launcher.config.values import Values
from launcher.tasks.bert.pretrained_settings import TOKENIZER_KEYS, complete_from_files
from launcher.tasks.bert.tokenizer import TokenizerSettings
from launcher.tasks.settings import BuiltInTask, check_heads, check_positions

EMBEDDINGS = ("word_embedding", "input_embedding")

# How text is prepared. A launch records the newest version in `task.data_version`, and a run that
# was stored without the key has the first, so that it resumes with the tokens that it had.
# Version 2 reads records and SQuAD 2.0, keeps vowel signs, and matches special tokens in a text.
DATA_VERSION = 2

SequenceLength = Annotated[Count, Field(ge=8)]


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
    activation: Literal["gelu", "gelu_tanh", "gelu_sigmoid", "relu", "leaky_relu"] = "gelu"
    relu_leak: NonNegative = 0.1
    attention_bias: bool = True
    segments: bool = True
    position_init: Literal["random", "cosine", "sinusoid"] = "random"
    mask_padding: bool = True
    train_word_lookup: bool = True


class BertSettings(BuiltInTask):
    FAMILY = "bert"
    INHERITED_KEYS = ("model", *TOKENIZER_KEYS)
    FREE_KEYS = (*BuiltInTask.FREE_KEYS, "model.ff_size")
    SIDECAR_FILES = {"vocab_file": pretrained.VOCABULARIES}
    IS_PRETRAINING: ClassVar[bool] = False

    model: Annotated[BertModelSettings, Key.OF_THE_WEIGHTS] = BertModelSettings.model_construct()
    vocab_file: Annotated[Text | None, Key.OF_THE_WEIGHTS] = None
    lowercase: Annotated[bool, Key.OF_THE_WEIGHTS] = True
    strip_accents: Annotated[bool | None, Key.OF_THE_WEIGHTS] = None
    tokenizer: Annotated[TokenizerSettings | None, Key.OF_THE_WEIGHTS] = None
    data_version: Annotated[Annotated[Count, Field(le=DATA_VERSION)] | None, Key.OF_THE_WEIGHTS] = (
        None
    )
    sequence_length: SequenceLength

    @property
    def sliceable(self) -> dict[str, str]:
        return {
            "table": "task.model.vocab_size",
            "attention": "task.model.num_heads",
            "feed_forward": "task.model.ff_size",
        }

    def problems(self, is_inference: bool) -> Iterator[str]:
        yield from super().problems(is_inference)
        model = self.model
        yield from check_heads("task.model", model.num_heads, model.hidden_size)
        yield from check_positions(
            "task.sequence_length", self.sequence_length, model.max_positions
        )
        if model.activation != "leaky_relu":
            reason = "without task.model.activation=leaky_relu"
            yield from unused(model, "task.model", ["relu_leak"], reason)
        if self.tokenizer and self.tokenizer.normalizer:
            reason = "with a tokenizer that has its own normalizer"
            yield from unused(self, "task", ["lowercase", "strip_accents"], reason)

    @classmethod
    def complete(cls, task: Values, chosen: Collection[str], is_source_there: bool) -> list[str]:
        if task.get("data_version") is None:
            task["data_version"] = DATA_VERSION
        source = task.get("init_from")
        if source and not (isinstance(source, str) and is_source_there):
            return []
        return complete_from_files(cls, task, chosen, cls.IS_PRETRAINING)

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """Leave `data_version` out of the non-default values, which make up a run's hash.

        Where the version changes the tokens, the names of the prepared data say so.
        """
        values = dump(self)
        if info.exclude_defaults:
            values.pop("data_version", None)
        return values


class FineTuningSettings(BertSettings):
    host_embedding: Annotated[Literal["none", "words", "all", "merged"], Key.OF_THE_WEIGHTS] = (
        "none"
    )
    skip_invalid: bool = False

    @property
    def sliceable(self) -> dict[str, str]:
        pieces = super().sliceable
        if self.host_embedding != "none":
            del pieces["table"]
        return pieces

    @property
    def skippable_padding(self) -> Padding:
        fields = ("tokens", "segments", "word_vectors", "position_vectors")
        needs = None if self.model.mask_padding else "task.model.mask_padding=true"
        return Padding("length", fields, self.sequence_length, needs)

    def data_notes(self, is_inference: bool) -> Iterator[str]:
        if not self.eval_files:
            yield "without task.eval_files, the training is not scored on held-out data"
