"""FastSpeech2: from tokens to a mel spectrogram."""

from launcher.tasks.fastspeech2.task import FastSpeech2

__all__ = ["FastSpeech2"]
