"""Graphcore's JSON presets, as choices of options and values of keys."""

from pathlib import Path

from launcher.config.json_files import read_settings
from launcher.errors import InputError
from launcher.trainer.presets import bert, bert_options, fastspeech2
from launcher.trainer.presets.preset import Preset


def read_preset(file: Path) -> Preset:
    given = read_settings(file)
    votes = [len(given.keys() & each.OPTIONS.keys()) for each in (bert_options, fastspeech2)]
    try:
        return (bert if votes[0] >= votes[1] else fastspeech2).translate(given)
    except InputError as error:
        raise InputError(*(f"{file}: {problem}" for problem in error.problems)) from None
