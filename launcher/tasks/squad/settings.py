"""The keys and checks of `task=squad`."""

from collections.abc import Iterator
from typing import Annotated

from launcher.config.fields import (
    NUMBER,
    Count,
    Text,
    unused_without,
)
from launcher.config.task import Parts
from launcher.errors import Problem
from launcher.tasks.bert.settings import EMBEDDINGS, FineTuningSettings, SequenceLength


class SquadSettings(FineTuningSettings):
    TARGET = "launcher.tasks.squad.Squad"

    parts: Parts = Parts.model_construct(before=EMBEDDINGS, after=("span_head",), ties={})
    sequence_length: SequenceLength = 384
    """Tokens per window, with the question, [CLS] and both [SEP]."""
    stride: Count | None = None
    """Tokens from one window's start to the next; null is 128, or 64 below length 384."""
    max_question_length: Count = 64
    """A longer question is cut, in tokens."""
    max_answer_length: Count = 30
    """A longer span is no answer, in tokens."""
    n_best: Count = 20
    """Starts and ends to pair per window, and answers to keep per question."""
    null_threshold: Annotated[float, NUMBER] | None = None
    """Give no answer if that scores this much above the best span; null is 0 for SQuAD 2.0, else
    never."""
    evaluation_script_file: Text | None = None
    """A Python script that is given the questions and predictions.json."""

    def problems(self, is_inference: bool) -> Iterator[str]:
        yield from super().problems(is_inference)
        if (self.stride or 0) > self.sequence_length:
            yield Problem(
                f"task.stride={self.stride}: would skip text between windows of "
                f"task.sequence_length={self.sequence_length}; lower it",
                *("task.stride", "task.sequence_length"),
            )
        if self.data != "files" and self.evaluation_script_file:
            yield Problem(
                f"task.evaluation_script_file: is not read with task.data={self.data}; leave one "
                "out",
                *("task.evaluation_script_file", "task.data"),
            )
        if self.lacks_files:
            names = ["evaluation_script_file", "null_threshold"]
            yield from unused_without(self, "task", names, "task.eval_files")


SETTINGS = SquadSettings
