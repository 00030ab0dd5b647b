"""Exact match and F1 as SQuAD 1.1 defines them, and a user's own script's."""

import json
import re
import string
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

from launcher.errors import InputError
from launcher.tasks.squad.questions import Question, write_questions
from launcher.wording import last_line

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words_of(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(NO_PUNCTUATION)).split()


def overlap_f1(guess: Sequence[Hashable], truth: Sequence[Hashable]) -> float:
    shared = (Counter(guess) & Counter(truth)).total()
    return 2 * shared / (len(guess) + len(truth)) if shared else 0.0


def match_and_f1(
    pairs: Sequence[tuple[Sequence[Hashable], Sequence[Sequence[Hashable]]]],
) -> dict[str, float]:
    """In percent, from each guess with its right answers, of which the nearest counts."""
    if not pairs:
        return {}
    f1 = sum(max(overlap_f1(guess, truth) for truth in truths) for guess, truths in pairs)
    matches = sum(guess in truths for guess, truths in pairs)
    return {"exact_match": 100 * matches / len(pairs), "f1": 100 * f1 / len(pairs)}


def scores_of(questions: Sequence[Question], predictions: Mapping[str, str]) -> dict[str, float]:
    pairs = [
        (words_of(predictions[question.id]), [words_of(text) for text, _ in question.answers])
        for question in questions
        if question.answers
    ]
    return match_and_f1(pairs) | ({"questions": len(pairs)} if pairs else {})


def run_script(script: str, questions: Sequence[Question], predictions: Path) -> dict[str, float]:
    """It is given just the questions that were answered, as one clean file."""
    with tempfile.TemporaryDirectory() as folder:
        write_questions(dataset := Path(folder, "questions.json"), questions)
        command = [sys.executable, script, str(dataset), str(predictions)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    subject = f"task.evaluation_script_file={script}"
    if done.returncode:
        last_words = last_line(done.stderr)
        raise InputError(f"{subject}: ended with status {done.returncode}: {last_words}")
    try:
        scores = json.loads(done.stdout[max(done.stdout.rfind("\n{"), 0) :])
        return {f"script_{name}": float(scores[name]) for name in ("exact_match", "f1")}
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{subject}: printed {done.stdout[-200:]!r}; it should end with JSON that has "
            "exact_match and f1"
        ) from None
