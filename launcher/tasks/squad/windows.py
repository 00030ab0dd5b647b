"""Questions with windows of their passages, on disk and as examples."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.tasks.bert.fine_tuning import TextEncoder
from launcher.tasks.bert.vocabulary import Vocabulary
from launcher.tasks.preparing import Ragged
from launcher.tasks.protocol import Example
from launcher.tasks.squad.questions import Question
from launcher.wording import counted

# Part of the cache key. Raise it when the files, or the way passages are cut, change.
FORMAT_VERSION = 1

# `first` and `length` count the passage's tokens, and `start` and `end` the example's.
WINDOW = np.dtype(
    [(name, "<i4") for name in ("question", "passage", "first", "length", "start", "end")]
)
NO_ANSWER = -1  # of an unlabelled question; a window without the answer points at [CLS]


@dataclass(frozen=True)
class Windowing:
    sequence_length: int
    stride: int
    max_question_length: int

    @property
    def question_length(self) -> int:
        """The most tokens of a question. A quarter of the sequence is kept for the passage."""
        return min(self.max_question_length, (self.sequence_length - 3) * 3 // 4)

    def spans(self, question_length: int, passage_length: int) -> Iterator[tuple[int, int]]:
        room, first = self.sequence_length - question_length - 3, 0
        while first + room < passage_length:
            yield first, room
            first += min(self.stride, room)
        yield first, passage_length - first


def write_windows(
    folder: Path, questions: Sequence[Question], encoder: TextEncoder, windowing: Windowing
) -> Iterator[str]:
    """Write the questions' windows to a folder, and yield notes on what was cut."""
    numbers = {text: n for n, text in enumerate(dict.fromkeys(q.passage for q in questions))}
    passages = list(encoder.encode(numbers))
    whole = [ids for ids, _ in encoder.encode(question.text for question in questions)]
    asked = [ids[: windowing.question_length] for ids in whole]

    windows, unseen = [], 0
    for index, question in enumerate(questions):
        ids, offsets = passages[numbers[question.passage]]
        answer, is_seen = _answer_tokens(question, offsets), False
        for first, length in windowing.spans(len(asked[index]), len(ids)):
            target = (0, 0) if question.is_labelled else (NO_ANSWER, NO_ANSWER)
            if answer and first <= answer[0] <= answer[1] < first + length:
                shift = len(asked[index]) + 2 - first
                target, is_seen = (answer[0] + shift, answer[1] + shift), True
            windows.append((index, numbers[question.passage], first, length, *target))
        unseen += bool(answer) and not is_seen

    np.save(folder / "windows.npy", np.array(windows, WINDOW))
    Ragged.write(folder / "asked", asked)
    Ragged.write(folder / "passages", [ids for ids, _ in passages])
    Ragged.write(folder / "offsets", [offsets for _, offsets in passages])
    rows = [
        [q.id, q.title, numbers[q.passage], q.text, q.answers, q.is_impossible, q.is_version_2]
        for q in questions
    ]
    (folder / "texts.json").write_text(json.dumps([list(numbers), rows]))
    if cut := sum(len(ids) > windowing.question_length for ids in whole):
        yield f"cut {counted(cut, 'question')} to {windowing.question_length} tokens"
    if unseen:
        yield f"no window holds the answer to {counted(unseen, 'question')}; lower task.stride"


def _answer_tokens(question: Question, offsets: np.ndarray) -> tuple[int, int] | None:
    """The first and last token that the first answer touches."""
    if not question.answers:
        return None
    text, start = question.answers[0]
    first = np.searchsorted(offsets[:, 1], start, "right")
    return int(first), int(np.searchsorted(offsets[:, 0], start + len(text))) - 1


class Windows:
    def __init__(self, folder: Path, vocabulary: Vocabulary, sequence_length: int) -> None:
        self._folder, self._vocabulary, self._length = folder, vocabulary, sequence_length
        self.table = np.load(folder / "windows.npy")
        self.asked, self._passages = Ragged(folder / "asked"), Ragged(folder / "passages")
        self.offsets = Ragged(folder / "offsets")

    @functools.cached_property
    def questions(self) -> list[Question]:
        passages, rows = json.loads((self._folder / "texts.json").read_bytes())
        return [Question(id, title, passages[n], *rest) for id, title, n, *rest in rows]

    def of_question(self, index: int) -> np.ndarray:
        return self.table[slice(*np.searchsorted(self._question_column, [index, index + 1]))]

    @functools.cached_property
    def _question_column(self) -> np.ndarray:
        return np.ascontiguousarray(self.table["question"])

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Example:
        question, passage, first, length, start, end = self.table[index].item()
        window = self._passages[passage][first : first + length]
        pair = self._vocabulary.pair(self.asked[question], window, self._length)
        return pair | {"question": np.int32(question), "span": np.array([start, end], np.int32)}
