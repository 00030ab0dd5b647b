"""The keys of `task=squad`."""

from typing import Annotated

from launcher.config.fields import (
    NUMBER,
    Count,
    Text,
)
from launcher.config.task import Parts
from launcher.tasks.bert.settings import EMBEDDINGS, FineTuningSettings, SequenceLength


class SquadSettings(FineTuningSettings):
    TARGET = "launcher.tasks.squad.Squad"

    parts: Parts = Parts.model_construct(before=EMBEDDINGS, after=("span_head",), ties={})
    sequence_length: SequenceLength = 384
    stride: Count | None = None
    max_question_length: Count = 64
    max_answer_length: Count = 30
    n_best: Count = 20
    null_threshold: Annotated[float, NUMBER] | None = None
    evaluation_script_file: Text | None = None


SETTINGS = SquadSettings
