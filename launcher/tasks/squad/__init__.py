"""Answering questions with a span of a passage, as in SQuAD 1.1."""

from launcher.tasks.squad.task import Squad

__all__ = ["Squad"]
