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
    format: Literal["text", "records"] = "text"
    text_field: Text | None = "text"
    held_out_fraction: BelowOne = 0.05
    mask_fraction: Annotated[Positive, Field(le=1)] = 0.15
    mask_tokens: Count | None = None
    duplication_factor: Annotated[Count, Key.TRAINING_ONLY] = 1
    epochs_in_memory: Annotated[Index, Key.TRAINING_ONLY] = 0
    mlm_transform: bool = True
    mlm_bias: bool = True
    perplexity: bool = True

    @property
    def lacks_files(self) -> bool:
        return self.format == "records" and super().lacks_files  # for text there is a demo


SETTINGS = BertPretrainingSettings
