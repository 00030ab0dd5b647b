"""Reading and writing SQuAD 1.1 JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from launcher.config.json_files import read_json_object
from launcher.errors import InputError
from launcher.tasks.preparing import Faults


class _Answer(BaseModel):
    text: str
    answer_start: int


class _Question(BaseModel):
    id: Annotated[str, Field(coerce_numbers_to_str=True)]
    question: str
    answers: list[_Answer] = []
    is_impossible: bool = False


class _Paragraph(BaseModel):
    context: str
    qas: list[Any]  # each is checked by itself, so that a faulty one can be left out


class _Article(BaseModel):
    title: Any = ""
    paragraphs: list[_Paragraph]


class _File(BaseModel):
    data: list[_Article]


@dataclass(frozen=True)
class Question:
    id: str
    title: str
    passage: str
    text: str
    answers: list[tuple[str, int]]  # each with its first character in the passage


def read_questions(files: Sequence[Path], needs_answers: bool, faults: Faults) -> list[Question]:
    questions: dict[str, Question] = {}
    for file in files:
        for place, title, passage, entry in _entries(file):
            try:
                parsed = _Question.model_validate(entry)
            except ValidationError as error:
                faults.add(f"{file}, {place}: {_first_problem(error)}")
                continue
            problem = next(_problems(parsed, passage, needs_answers), None)
            if problem or parsed.id in questions:
                faults.add(f"{file}, {place}: {problem or 'has the id of another; rename one'}")
                continue
            answers = [(answer.text, answer.answer_start) for answer in parsed.answers]
            questions[parsed.id] = Question(parsed.id, title, passage, parsed.question, answers)
    return list(questions.values())


def _entries(file: Path) -> Iterator[tuple[str, str, str, Any]]:
    try:
        articles = _File.model_validate(read_json_object(file)).data
    except ValidationError as error:
        raise InputError(f"{file}: is not in SQuAD's layout: {_first_problem(error)}") from None
    for a, article in enumerate(articles):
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


def _problems(question: _Question, passage: str, needs_answers: bool) -> Iterator[str]:
    if question.is_impossible:
        yield "is marked impossible, as in SQuAD 2.0; use SQuAD 1.1, in which all have an answer"
    if needs_answers and not question.answers:
        yield "has no answer to train on; add one"
    try:
        (question.question + passage).encode()
    except UnicodeEncodeError:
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


def write_questions(file: Path, questions: Iterable[Question]) -> None:
    articles: dict[str, dict[str, list[Any]]] = {}
    for question in questions:
        answers = [{"text": text, "answer_start": start} for text, start in question.answers]
        entry = {"id": question.id, "question": question.text, "answers": answers}
        articles.setdefault(question.title, {}).setdefault(question.passage, []).append(entry)
    data = [
        {
            "title": title,
            "paragraphs": [{"context": text, "qas": qas} for text, qas in each.items()],
        }
        for title, each in articles.items()
    ]
    file.write_text(json.dumps({"version": "1.1", "data": data}))
