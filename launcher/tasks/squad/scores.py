"""Exact match and F1 as SQuAD 1.1 and 2.0 define them, and a user's own script's."""

import json
import re
import string
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from launcher.errors import InputError
from launcher.tasks.squad.decoding import Answers
from launcher.tasks.squad.questions import Question, write_questions
from launcher.wording import last_line

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
GROUP_SCORES = ("HasAns_exact", "HasAns_f1", "NoAns_exact", "NoAns_f1")


def words_of(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(NO_PUNCTUATION)).split()


def overlap_f1(guess: Sequence[Hashable], truth: Sequence[Hashable]) -> float:
    shared = (Counter(guess) & Counter(truth)).total()
    return 2 * shared / (len(guess) + len(truth)) if shared else 0.0


def match_and_f1(
    pairs: Sequence[tuple[Sequence[Hashable], Sequence[Sequence[Hashable]]]],
) -> dict[str, float]:
    """Exact match and F1 in percent. Each guess is scored against its nearest right answer."""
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


def scores_with_null(
    answered: Sequence[tuple[Question, Answers]], null_threshold: float
) -> dict[str, float]:
    """SQuAD 2.0's scores, with the official scorer's names for those that 1.1 lacks."""
    labelled = [(question, answers) for question, answers in answered if question.is_labelled]
    if not labelled:
        return {}
    has_answer = np.array([not question.is_impossible for question, _ in labelled])
    odds = np.array([answers.null_odds for _, answers in labelled])
    # Each row holds a question's exact match and F1.
    with_span = np.array([_points(question, each.best_span) for question, each in labelled])
    with_null = np.array([_points(question, "") for question, _ in labelled])
    points = np.where(odds[:, None] > null_threshold, with_null, with_span)

    exact, f1 = 100 * points.mean(0)
    scores = {"exact_match": exact, "f1": f1, "questions": len(points)}
    for name, group in (("HasAns", points[has_answer]), ("NoAns", points[~has_answer])):
        if len(group):
            exact, f1 = 100 * group.mean(0)
            scores |= {f"{name}_exact": exact, f"{name}_f1": f1, f"{name}_total": len(group)}
    for column, name in enumerate(("best_exact", "best_f1")):
        gain, threshold = _best_threshold(odds, (with_span - with_null)[:, column])
        scores[name] = 100 * (with_null[:, column].sum() + gain) / len(points)
        scores[f"{name}_thresh"] = threshold
    return {name: np.asarray(value).item() for name, value in scores.items()}


def _points(question: Question, guess: str) -> tuple[float, float]:
    """One guess's exact match and F1. An answer without words, such as 'the', counts as none."""
    truths = [words for text, _ in question.answers if (words := words_of(text))]
    words = words_of(guess)
    if not truths:
        return float(not words), float(not words)
    return float(words in truths), max(overlap_f1(words, truth) for truth in truths)


def _best_threshold(odds: np.ndarray, gains: np.ndarray) -> tuple[float, float]:
    """The most that can be gained by answering all questions up to some odds, and those odds."""
    levels, level_of = np.unique(odds, return_inverse=True)
    totals = np.cumsum(np.bincount(level_of, gains))
    if totals.max() <= 0:
        return 0.0, min(0.0, levels[0] - 1)
    return totals.max(), levels[totals.argmax()]


def run_script(script: str, questions: Sequence[Question], predictions: Path) -> dict[str, float]:
    """The scores of the user's script, which gets the answered questions as one clean file."""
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
        exact = scores["exact"] if "exact" in scores else scores["exact_match"]
        return {"script_exact_match": float(exact), "script_f1": float(scores["f1"])}
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{subject}: printed {done.stdout[-200:]!r}; it should end with JSON that has "
            "exact_match (or exact) and f1"
        ) from None
