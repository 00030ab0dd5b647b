"""Telling whether two sentences say the same, as in MRPC."""

from launcher.tasks.settings import on_first_use

__getattr__ = on_first_use(__name__, "Mrpc")
