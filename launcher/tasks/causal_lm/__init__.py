"""Predicting the next token, with a decoder of the Llama family."""

from launcher.tasks.settings import on_first_use

__getattr__ = on_first_use(__name__, "CausalLm")
