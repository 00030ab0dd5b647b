"""From the logits of a question's windows to its best answers, in the passage's own words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# What stands in when no span qualifies, as in Google's BERT.
NO_ANSWER = "empty"


@dataclass(frozen=True)
class Answers:
    n_best: list[dict[str, Any]]  # best first
    best_span: str  # empty if no span qualifies
    null_odds: float  # by how much no answer outscores that span

    def text(self, null_threshold: float | None) -> str:
        if null_threshold is None:
            return self.best_span or NO_ANSWER
        return "" if self.null_odds > null_threshold else self.best_span


@dataclass(frozen=True)
class Decoder:
    n_best: int
    max_answer_length: int

    def answers(
        self,
        passage: str,
        offsets: np.ndarray,
        windows: np.ndarray,
        lead: int,
        logits: Sequence[np.ndarray],
        lists_null: bool,
    ) -> Answers:
        """A question's best answers. Each window has logits [2, S], its passage from `lead` on."""
        spans = sorted(self._spans(windows, lead, logits), key=lambda span: -span[2] - span[3])
        distinct: dict[str, tuple[float, float]] = {}
        for first, last, start_logit, end_logit in spans:
            distinct.setdefault(
                passage[offsets[first, 0] : offsets[last, 1]], (start_logit, end_logit)
            )
            if len(distinct) == self.n_best:
                break
        best_span, best_logits = next(iter(distinct.items()), ("", (0.0, 0.0)))
        # A window without the answer points at [CLS] too, so the least sure of them counts.
        null_logits = min(((float(each[0, 0]), float(each[1, 0])) for each in logits), key=sum)
        if lists_null:
            distinct = dict(
                sorted([*distinct.items(), ("", null_logits)], key=lambda x: -sum(x[1]))
            )
        distinct = distinct or {NO_ANSWER: (0.0, 0.0)}
        totals = np.sum(list(distinct.values()), axis=1)
        weights = np.exp(totals - totals.max())
        n_best = [
            {"text": text, "probability": float(share), "start_logit": start, "end_logit": end}
            for (text, (start, end)), share in zip(
                distinct.items(), weights / weights.sum(), strict=True
            )
        ]
        return Answers(n_best, best_span, sum(null_logits) - sum(best_logits))

    def _spans(
        self, windows: np.ndarray, lead: int, logits: Sequence[np.ndarray]
    ) -> Iterator[tuple[int, int, float, float]]:
        """The candidate spans: first and last token in the passage, and their logits."""
        best_window = _best_windows(windows)
        for number, scores in enumerate(logits):
            first, length = int(windows["first"][number]), int(windows["length"][number])
            starts, ends = (np.argsort(-scores, kind="stable")[:, : self.n_best] - lead).tolist()
            for start in starts:
                if not (0 <= start < length and best_window[first + start] == number):
                    continue
                for end in ends:
                    if start <= end < min(length, start + self.max_answer_length):
                        pair = float(scores[0, lead + start]), float(scores[1, lead + end])
                        yield first + start, first + end, *pair


def _best_windows(windows: np.ndarray) -> np.ndarray:
    """For each of the passage's tokens, the window that gives it the most context on both sides."""
    total = windows["first"][-1] + windows["length"][-1]
    best, best_window = np.full(total, -1.0), np.zeros(total, int)
    for number, (first, length) in enumerate(windows[["first", "length"]].tolist()):
        left, own = np.arange(length), slice(first, first + length)
        context = np.minimum(left, left[::-1]) + 0.01 * length
        best_window[own] = np.where(context > best[own], number, best_window[own])
        best[own] = np.maximum(context, best[own])
    return best_window
