"""Answering questions with a span of a passage, as in SQuAD 1.1 and 2.0."""

from launcher.tasks.settings import on_first_use

__getattr__ = on_first_use(__name__, "Squad")
