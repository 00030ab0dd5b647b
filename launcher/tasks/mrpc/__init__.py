"""Telling whether two sentences say the same, as in MRPC."""

from launcher.tasks.mrpc.task import Mrpc

__all__ = ["Mrpc"]
