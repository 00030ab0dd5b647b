"""The SQuAD task: its data, its head and its scores.

Shapes: S positions, H width.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.tasks.bert.fine_tuning import FineTuning, TextEncoder
from launcher.tasks.bert.task import Params
from launcher.tasks.dropout import Dropout
from launcher.tasks.layers import MASKED_SCORE, Dense, cross_entropy
from launcher.tasks.preparing import InvalidItems
from launcher.tasks.protocol import Example, Results
from launcher.tasks.squad import scores
from launcher.tasks.squad.decoding import Answers, Decoder
from launcher.tasks.squad.questions import VERSION_2_MARKS, Question, read_questions
from launcher.tasks.squad.windows import (
    FORMAT_VERSION,
    NO_ANSWER,
    Windowing,
    Windows,
    write_windows,
)


class Squad(FineTuning):
    HEAD = "QuestionAnswering"

    changed_since_version_1 = VERSION_2_MARKS

    def __init__(
        self,
        stride: int | None,
        max_question_length: int,
        max_answer_length: int,
        n_best: int,
        evaluation_script_file: str | None,
        null_threshold: float | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        stride = stride or (128 if self.sequence_length >= 384 else 64)
        self.windowing = Windowing(self.sequence_length, stride, max_question_length)
        self.decoder = Decoder(n_best, max_answer_length)
        self.script, self.null_threshold = evaluation_script_file, null_threshold
        self.reads_version_2 = self.tokenization.data_version > 1
        self.held_out: Windows | None = None

    # Data

    def texts(self, files: list[Path]) -> list[str]:
        invalid = InvalidItems("question", skip_invalid=True)
        questions = read_questions(files, False, invalid, self.reads_version_2)
        return list(dict.fromkeys(text for each in questions for text in (each.passage, each.text)))

    def examples(self, split: str) -> Windows | None:
        def build(folder: Path, encoder: TextEncoder) -> Iterator[str]:
            invalid = InvalidItems("question", self.skip_invalid)
            questions = read_questions(
                self.files[split], split == "train", invalid, self.reads_version_2
            )
            yield from invalid.report()
            yield from write_windows(folder, questions, encoder, self.windowing)

        if not self.files[split]:
            return None
        folder = self.prepared("squad", split, [FORMAT_VERSION, vars(self.windowing)], build)
        windows = Windows(folder, self.vocabulary, self.sequence_length)
        if split == "eval":
            self.held_out = windows
        return windows

    def generate(self, rng: np.random.Generator) -> Example:
        question = self.random_words(rng, min(self.windowing.question_length, 16))
        passage = self.random_words(rng, self.sequence_length - len(question) - 3)
        start = rng.integers(len(passage))
        span = len(question) + 2 + np.array([start, min(start + rng.integers(4), len(passage) - 1)])
        example = self.vocabulary.pair(question, passage, self.sequence_length)
        return self.augment(example | {"question": np.int32(0), "span": span}, rng)

    # Model

    def init(self, key: jax.Array) -> Params:
        encoder, head = jax.random.split(key)
        span_head = Dense.init(head, self.sizes.hidden_size, 2, self.sizes.init_std)
        return {**self.init_encoder(encoder), "span_head": span_head}

    def span_head(self, params: Params, x_SH: jax.Array, example: Example, dropout: Dropout) -> Any:
        """The start's logits and the end's: [2, S]."""
        return params["span_head"](x_SH).T

    # Losses and scores

    def losses(self, prediction: jax.Array, example: Example) -> dict[str, jax.Array]:
        span, logits = example["span"], jnp.where(self.is_token(example), prediction, MASKED_SCORE)
        start, end = jnp.where(span == NO_ANSWER, 0, cross_entropy(logits, span))
        return {"start": start, "end": end}

    def counts(self, example: Example) -> dict[str, float]:
        return dict.fromkeys(("start", "end"), float(example["span"][0] != NO_ANSWER))

    def score(self, results: Results) -> dict[str, float]:
        if self.held_out is None:  # generated data has no words, so its positions stand in
            pairs = [(_positions(x.argmax(-1)), [_positions(each["span"])]) for each, x in results]
            return scores.match_and_f1(pairs)
        threshold = self.null_threshold
        if threshold is None and any(each.is_version_2 for each in self.held_out.questions):
            threshold = 0.0
        answered = list(self._answers(self.held_out, results, threshold is not None))
        questions = [question for question, _ in answered]
        predictions = {question.id: answers.text(threshold) for question, answers in answered}
        _write(results.folder / "predictions.json", predictions)
        _write(
            results.folder / "nbest_predictions.json", {q.id: each.n_best for q, each in answered}
        )
        if threshold is None:
            found = scores.scores_of(questions, predictions)
        else:
            _write(results.folder / "null_odds.json", {q.id: x.null_odds for q, x in answered})
            found = scores.scores_with_null(answered, threshold)
            if results.is_rehearsal and found:  # the first batch may lack one kind of question
                found = dict.fromkeys(scores.GROUP_SCORES, 0.0) | found
        if self.script and found:
            labelled = [question for question in questions if question.is_labelled]
            found |= scores.run_script(self.script, labelled, results.folder / "predictions.json")
        return found

    def _answers(
        self, data: Windows, results: Results, lists_null: bool
    ) -> Iterator[tuple[Question, Answers]]:
        for index, rows in itertools.groupby(results, key=lambda row: int(row[0]["question"])):
            logits, windows = [each for _, each in rows], data.of_question(index)
            if len(logits) < len(windows) and not results.is_rehearsal:
                return  # eval.max_examples has ended within its passage
            question, offsets = data.questions[index], data.offsets[windows["passage"][0]]
            lead = len(data.asked[index]) + 2
            place = question.passage, offsets, windows, lead
            yield question, self.decoder.answers(*place, logits, lists_null)


def _positions(span: np.ndarray) -> range:
    return range(span[0], span[1] + 1)


def _write(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
