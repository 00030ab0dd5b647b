"""The keys of `task=bert_pretraining`."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.config.fields import (
    BelowOne,
    Count,
    Index,
    Key,
    Positive,
    Text,
)
from launcher.config.task import Parts
from launcher.tasks.bert.settings import EMBEDDINGS, BertSettings, SequenceLength


class BertPretrainingSettings(BertSettings):
    TARGET = "launcher.tasks.bert_pretraining.BertPretraining"

    parts: Parts = Parts.model_construct(
        before=EMBEDDINGS,
        after=("mlm_transform", "mlm_head", "nsp_head"),
        ties={"mlm_head": "word_embedding"},
    )
    sequence_length: SequenceLength = 64
    """Tokens per example, with [CLS] and both [SEP]."""
    format: Literal["text", "records"] = "text"
    """text (plain, JSONL, CSV or Parquet) or records (Graphcore's binary files)."""
    text_field: Text | None = "text"
    """The field or column with the text; null reads every file as plain text."""
    held_out_fraction: BelowOne = 0.05
    """The share held out when there are no eval_files."""
    mask_fraction: Annotated[Positive, Field(le=1)] = 0.15
    """The share of tokens to predict."""
    mask_tokens: Count | None = None
    """The most to predict per example; null has no limit, and is 20 in records."""
    duplication_factor: Annotated[Count, Key.TRAINING_ONLY] = 1
    """records: how often each file holds the text; an epoch reads one such share."""
    epochs_in_memory: Annotated[Index, Key.TRAINING_ONLY] = 0
    """records: keep this many epochs in memory; 0 reads from the files."""
    mlm_transform: bool = True
    """false leaves out the dense layer and norm before the projection."""
    mlm_bias: bool = True
    """false leaves out the projection's bias."""
    perplexity: bool = True
    """Report the masked words' perplexity."""

    @property
    def lacks_files(self) -> bool:
        return self.format == "records" and super().lacks_files  # for text there is a demo


SETTINGS = BertPretrainingSettings
