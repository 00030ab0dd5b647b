"""Reading and writing SQuAD's JSON, of version 1.1 or 2.0."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from launcher.config.json_files import parse_json
from launcher.errors import InputError
from launcher.tasks.preparing import InvalidItems
from launcher.tasks.text_files import is_unicode, open_bytes

# What any file of version 2.0 has in its text.
VERSION_2_MARKS = r'"(is_impossible"\s*:\s*(?!false|\s)|version"\s*:\s*"?[vV]?2)'


class _Answer(BaseModel):
    text: str
    answer_start: int


class _Question(BaseModel):
    id: Annotated[str, Field(coerce_numbers_to_str=True)]
    question: str
    answers: list[_Answer] = []
    is_impossible: bool | None = None


class _Paragraph(BaseModel):
    context: str
    qas: list[Any]  # each is checked by itself, so that a faulty one can be left out


class _Article(BaseModel):
    title: Any = ""
    paragraphs: list[_Paragraph]


class _File(BaseModel):
    version: Any = None
    data: list[_Article]


@dataclass(frozen=True)
class Question:
    id: str
    title: str
    passage: str
    text: str
    answers: list[tuple[str, int]]  # each with its first character in the passage
    is_impossible: bool = False
    is_version_2: bool = False  # its file may have questions without an answer

    @property
    def is_labelled(self) -> bool:
        return bool(self.answers) or self.is_impossible


def read_questions(
    files: Sequence[Path], needs_answers: bool, invalid: InvalidItems, reads_version_2: bool = True
) -> list[Question]:
    questions: dict[str, Question] = {}
    for file in files:
        content = _read(file)
        entries = list(_entries(content))
        objects = [entry for *_, entry in entries if isinstance(entry, dict)]
        is_version_2 = reads_version_2 and (
            bool(re.match("[vV]?2", str(content.version)))
            or any(entry.get("is_impossible") for entry in objects)
        )
        # The official scorer goes by an empty list alone. A test set has only empty ones.
        is_empty_impossible = is_version_2 and any(entry.get("answers") for entry in objects)
        for place, title, passage, entry in entries:
            try:
                parsed = _Question.model_validate(entry)
            except ValidationError as error:
                invalid.add(f"{file}, {place}: {_first_problem(error)}")
                continue
            if parsed.is_impossible is None:
                parsed.is_impossible = is_empty_impossible and entry.get("answers") == []
            problem = next(_problems(parsed, passage, needs_answers, reads_version_2), None)
            if problem or parsed.id in questions:
                invalid.add(f"{file}, {place}: {problem or 'has the id of another; rename one'}")
                continue
            answers = [(answer.text, answer.answer_start) for answer in parsed.answers]
            questions[parsed.id] = Question(
                parsed.id,
                title,
                passage,
                parsed.question,
                answers,
                parsed.is_impossible,
                is_version_2,
            )
    return list(questions.values())


def _read(file: Path) -> _File:
    with open_bytes(file) as stream:
        content = parse_json(stream.read(), file)
    try:
        return _File.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{file}: is not in SQuAD's layout: {_first_problem(error)}") from None


def _entries(content: _File) -> Iterator[tuple[str, str, str, Any]]:
    for a, article in enumerate(content.data):
        for p, paragraph in enumerate(article.paragraphs):
            for q, entry in enumerate(paragraph.qas):
                has_id = isinstance(entry, dict) and "id" in entry
                place = f"question {entry['id']}" if has_id else f"data.{a}.paragraphs.{p}.qas.{q}"
                yield place, str(article.title), paragraph.context, entry


def _first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"])) or "it"
    if first["type"] == "missing":
        return f"{place} is missing; add it"
    rule = "should be an object" if first["type"] == "model_type" else first["msg"]
    return f"{place} is {json.dumps(first['input'])[:60]}, and {rule.removeprefix('Input ')}"


def _problems(
    question: _Question, passage: str, needs_answers: bool, reads_version_2: bool
) -> Iterator[str]:
    if question.is_impossible and not reads_version_2:
        yield "is marked impossible, which task.data_version=1 does not read; launch a new run"
    if question.is_impossible and question.answers:
        yield "is marked impossible, and has an answer; move that to plausible_answers"
    if needs_answers and not (question.answers or question.is_impossible):
        yield 'has no answer to train on; add one, or "is_impossible": true'
    if not is_unicode(question.question + passage):
        yield "it or its passage holds half of a surrogate pair; remove that"
    for answer in question.answers:
        text, start = answer.text, answer.answer_start
        found = passage[start : start + len(text)] if start >= 0 else ""
        if not text.strip():
            yield "has a blank answer; fill it in"
        elif found != text:
            true_start = passage.find(text)
            advice = f"it is at {true_start}" if true_start >= 0 else "the passage lacks it"
            yield f"answer_start={start} points at {found!r}, not at the answer {text!r}; {advice}"


def write_questions(file: Path, questions: Sequence[Question]) -> None:
    is_version_2 = any(question.is_version_2 for question in questions)
    articles: dict[str, dict[str, list[Any]]] = {}
    for question in questions:
        answers = [{"text": text, "answer_start": start} for text, start in question.answers]
        entry: dict[str, Any] = {"id": question.id, "question": question.text, "answers": answers}
        if is_version_2:
            entry["is_impossible"] = question.is_impossible
        articles.setdefault(question.title, {}).setdefault(question.passage, []).append(entry)
    data = [
        {
            "title": title,
            "paragraphs": [{"context": text, "qas": qas} for text, qas in each.items()],
        }
        for title, each in articles.items()
    ]
    file.write_text(json.dumps({"version": "v2.0" if is_version_2 else "1.1", "data": data}))
