"""The keys, checks and notes of `task=bert_pretraining`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from launcher.config.fields import (
    BelowOne,
    Count,
    Index,
    Key,
    Positive,
    Text,
    unused,
    unused_without,
)
from launcher.config.task import Parts
from launcher.errors import Problem
from launcher.tasks.bert.settings import EMBEDDINGS, BertSettings, SequenceLength

RECORD_SLOTS = 20  # for masked tokens, unless task.mask_tokens says otherwise


class BertPretrainingSettings(BertSettings):
    TARGET = "launcher.tasks.bert_pretraining.BertPretraining"
    INHERITED_KEYS = (*BertSettings.INHERITED_KEYS, "mlm_transform", "mlm_bias")
    IS_PRETRAINING = True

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
        return super().lacks_files and not self.has_demo_data

    @property
    def has_demo_data(self) -> bool:
        return self.format == "text"

    @property
    def holds_out_data(self) -> bool:
        return self.format == "text"

    def problems(self, is_inference: bool) -> Iterator[str]:
        yield from super().problems(is_inference)
        of_other_format = {
            "text": ["duplication_factor", "epochs_in_memory"],
            "records": ["text_field", "held_out_fraction", "mask_fraction"],
        }[self.format]
        yield from unused(
            self, "task", of_other_format, f"with task.format={self.format}", "task.format"
        )
        if self.format == "text" and not (self.train_files or self.eval_files):
            yield from unused_without(self, "task", ["text_field"], "task.train_files")
        slots = self.mask_tokens or (RECORD_SLOTS if self.format == "records" else 0)
        if slots >= self.sequence_length:
            yield Problem(
                f"task.mask_tokens={slots}: leaves no room in task.sequence_length="
                f"{self.sequence_length}; lower it",
                *("task.mask_tokens", "task.sequence_length"),
            )

    def data_notes(self, is_inference: bool) -> Iterator[str]:
        if not (self.train_files or (is_inference and self.eval_files)):
            yield "demo data: the text of Python's own help; name yours in task.train_files"


SETTINGS = BertPretrainingSettings
