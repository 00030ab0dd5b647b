"""Answering questions with a span of a passage, as in SQuAD 1.1 and 2.0."""

from launcher.tasks.squad.task import Squad

__all__ = ["Squad"]
