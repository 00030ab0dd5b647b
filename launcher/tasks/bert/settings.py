"""Schemas of the tasks that are built on BERT."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from launcher.config.fields import (
    NUMBER,
    BelowOne,
    Count,
    Index,
    NonNegative,
    Positive,
    Settings,
    Text,
)
from launcher.config.task import BuiltInTask, Parts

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
    model: BertModelSettings = BertModelSettings.model_construct()
    vocab_file: Text | None = None
    lowercase: bool = True
    strip_accents: bool | None = None
    tokenizer: TokenizerSettings | None = None
    data_version: Annotated[Count, Field(le=DATA_VERSION)] | None = None
    sequence_length: SequenceLength

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """The data's version is no part of a run's hash, which is made from the non-defaults.

        Where the version changes the tokens, the names of the prepared data say so.
        """
        values = dump(self)
        if info.exclude_defaults:
            values.pop("data_version", None)
        return values


class BertPretrainingSettings(BertSettings):
    parts: Parts = Parts.model_construct(
        before=EMBEDDINGS,
        after=("mlm_transform", "mlm_head", "nsp_head"),
        ties={"mlm_head": "word_embedding"},
    )
    sequence_length: SequenceLength = 64
    format: Literal["text", "records"] = "text"
    text_field: Text | None = "text"
    held_out_fraction: BelowOne = 0.05
    mask_fraction: Annotated[Positive, Field(le=1)] = 0.15
    mask_tokens: Count | None = None
    duplication_factor: Count = 1
    epochs_in_memory: Index = 0
    mlm_transform: bool = True
    mlm_bias: bool = True
    perplexity: bool = True

    @property
    def lacks_files(self) -> bool:
        return self.format == "records" and super().lacks_files  # for text there is a demo


class FineTuningSettings(BertSettings):
    host_embedding: Literal["none", "words", "all", "merged"] = "none"
    skip_invalid: bool = False


class SquadSettings(FineTuningSettings):
    parts: Parts = Parts.model_construct(before=EMBEDDINGS, after=("span_head",), ties={})
    sequence_length: SequenceLength = 384
    stride: Count | None = None
    max_question_length: Count = 64
    max_answer_length: Count = 30
    n_best: Count = 20
    null_threshold: Annotated[float, NUMBER] | None = None
    evaluation_script_file: Text | None = None


class MrpcSettings(FineTuningSettings):
    parts: Parts = Parts.model_construct(before=EMBEDDINGS, after=("pair_head",), ties={})
    sequence_length: SequenceLength = 128
    pooler_activation: Literal["tanh", "relu"] = "tanh"
