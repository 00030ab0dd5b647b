"""Schemas of the tasks that are built on BERT."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from launcher.config.fields import (
    BelowOne,
    Count,
    Index,
    Key,
    NonNegative,
    Positive,
    Settings,
    Text,
)
from launcher.tasks.settings import BuiltInTask

EMBEDDINGS = ("word_embedding", "input_embedding")
RECORD_SLOTS = 20  # for masked tokens, unless task.mask_tokens says otherwise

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


class SpecialTokens(Settings):
    pad: Text = "[PAD]"
    unk: Text = "[UNK]"
    cls: Text = "[CLS]"
    sep: Text = "[SEP]"
    mask: Text = "[MASK]"


class AddedToken(Settings):
    """A token that is matched whole, with the flags that the tokenizers library gives it."""

    content: Text
    id: Index | None = None
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = True
    special: bool = False


class TokenizerSettings(Settings):
    """Where a tokenizer differs from BERT's, beside letter case and accents."""

    normalizer: dict[str, Any] | None = None  # as in tokenizer.json
    pre_tokenizer: dict[str, Any] | None = None  # as in tokenizer.json
    split_chinese: bool = True
    clean_text: bool = True
    subword_prefix: str = "##"
    max_word_length: Count = 100
    split_special_tokens: bool = False
    special_tokens: SpecialTokens = SpecialTokens.model_construct()
    added_tokens: tuple[AddedToken, ...] = ()


class BertSettings(BuiltInTask):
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

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """The data's version is no part of a run's hash, which is made from the non-defaults.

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
