"""FastSpeech2: from tokens to a mel spectrogram."""

from launcher.tasks.settings import on_first_use

__getattr__ = on_first_use(__name__, "FastSpeech2")
