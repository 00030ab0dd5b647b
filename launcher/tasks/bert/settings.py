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
    unused_without,
)
from launcher.config.task import ModelSize, Padding
from launcher.config.values import Values
from launcher.tasks.bert.pretrained_settings import TOKENIZER_KEYS, complete_from_files
from launcher.tasks.bert.tokenizer import TokenizerSettings
from launcher.tasks.settings import (
    BuiltInTask,
    check_heads,
    check_positions,
    transformer_size,
)

EMBEDDINGS = ("word_embedding", "input_embedding")

# How text is prepared. A launch records the newest version in `task.data_version`, and a run that
# was stored without the key has the first, so that it resumes with the tokens that it had.
# Version 2 reads records and SQuAD 2.0, keeps vowel signs, and matches special tokens in a text.
DATA_VERSION = 2

SequenceLength = Annotated[Count, Field(ge=8)]


DEFAULT_VOCAB_SIZE = 2048


class BertModelSettings(Settings):
    num_layers: Count = 2
    """Encoder layers."""
    hidden_size: Count = 128
    """The model's width."""
    num_heads: Count = 2
    """Attention heads; they must divide the width."""
    ff_size: Count | None = None
    """The feed-forward width; null is 4 x hidden_size."""
    vocab_size: Annotated[Count, Field(ge=16)] | None = None
    """Rows of the word table; null is the length of vocab_file, or 2048 without one."""
    max_positions: Count = 512
    """Rows of the position table."""
    dropout: BelowOne = 0.1
    """On embeddings and on each layer's two outputs."""
    attention_dropout: BelowOne = 0.1
    """On attention probabilities."""
    layer_norm_eps: Positive = 1e-12
    """Added to the variance."""
    init_std: Positive = 0.02
    """Of the truncated normal that matrices start from."""
    activation: Literal["gelu", "gelu_tanh", "gelu_sigmoid", "relu", "leaky_relu"] = "gelu"
    """gelu, gelu_tanh, gelu_sigmoid, relu or leaky_relu."""
    relu_leak: NonNegative = 0.1
    """The slope of leaky_relu below 0."""
    attention_bias: bool = True
    """false leaves the biases out of attention, as Graphcore's BERT does."""
    segments: bool = True
    """false leaves the segment table out, as DistilBERT does."""
    position_init: Literal["random", "cosine", "sinusoid"] = "random"
    """What the position table starts as: random, cosine or sinusoid."""
    mask_padding: bool = True
    """false lets attention see the padding."""
    train_word_lookup: bool = True
    """false sends no gradient through the lookup; a tied head still trains the table."""


class BertSettings(BuiltInTask):
    FAMILY = "bert"
    INHERITED_KEYS: ClassVar[tuple[str, ...]] = ("model", *TOKENIZER_KEYS)
    FREE_KEYS = (*BuiltInTask.FREE_KEYS, "model.ff_size")
    SIDECAR_FILES = {"vocab_file": pretrained.VOCABULARIES}
    IS_PRETRAINING: ClassVar[bool] = False

    model: Annotated[BertModelSettings, Key.OF_THE_WEIGHTS] = BertModelSettings.model_construct()
    vocab_file: Annotated[Text | None, Key.OF_THE_WEIGHTS] = None
    """A WordPiece vocab.txt or tokenizer.json; null is that of init_from, or is built from the
    training text."""
    lowercase: Annotated[bool, Key.OF_THE_WEIGHTS] = True
    """false keeps case and accents."""
    strip_accents: Annotated[bool | None, Key.OF_THE_WEIGHTS] = None
    """true strips all combining marks, false none; null strips accents when lowercasing."""
    tokenizer: Annotated[TokenizerSettings | None, Key.OF_THE_WEIGHTS] = None
    """How the tokenizer differs from BERT's; null is taken from init_from or a tokenizer.json."""
    data_version: Annotated[Annotated[Count, Field(le=DATA_VERSION)] | None, Key.OF_THE_WEIGHTS] = (
        None
    )
    """The rules by which text is prepared; a launch records the newest, for its resumes."""
    sequence_length: SequenceLength

    @property
    def sliceable(self) -> dict[str, str]:
        return {
            "table": "task.model.vocab_size",
            "attention": "task.model.num_heads",
            "feed_forward": "task.model.ff_size",
        }

    @property
    def heads(self) -> dict[str, int]:
        return {"task.model.num_heads": self.model.num_heads}

    @property
    def parameter_counts(self) -> tuple[int, int] | None:
        model, width = self.model, self.model.hidden_size
        if model.vocab_size is None:
            return None
        stack = model.num_layers * width * (4 * width + 2 * (model.ff_size or 4 * width) + 13)
        return stack + width * (model.vocab_size + model.max_positions + width), stack

    @property
    def size_estimate(self) -> ModelSize:
        model, width = self.model, self.model.hidden_size
        stack = model.num_layers * width * (4 * width + 2 * (model.ff_size or 4 * width))
        total = stack + width * (model.vocab_size or DEFAULT_VOCAB_SIZE)
        return transformer_size(total, stack, model.num_layers * width, self.sequence_length)

    def problems(self, is_inference: bool) -> Iterator[str]:
        yield from super().problems(is_inference)
        model = self.model
        yield from check_heads("task.model", model.num_heads, model.hidden_size)
        yield from check_positions(
            "task.sequence_length", self.sequence_length, model.max_positions
        )
        if model.activation != "leaky_relu":
            needed = "task.model.activation=leaky_relu"
            yield from unused_without(model, "task.model", ["relu_leak"], needed)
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
    """Look up on the host: none, words, all (words and positions) or merged (their sum)."""
    skip_invalid: bool = False
    """Count and leave out faulty examples, in place of refusing the file."""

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
        return Padding("length", dict.fromkeys(fields, (0,)), self.sequence_length, needs)

    def data_notes(self, is_inference: bool) -> Iterator[str]:
        if not self.eval_files:
            yield "without task.eval_files, the training is not scored on held-out data"
