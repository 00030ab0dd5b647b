"""From wavs with TextGrid alignments to the prepared layout."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from launcher.errors import InputError
from launcher.tasks.fastspeech2 import audio
from launcher.tasks.fastspeech2.prepared import ENDINGS, Files, Stats, load_array
from launcher.tasks.preparing import InvalidItems

logger = logging.getLogger(__name__)

# Part of the cache key. Raise it when the features, or the symbols' ids, change.
FORMAT_VERSION = 1

VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
# Trained token tables depend on this order. Token 0 is padding.
SYMBOLS = [
    *("<pad>", "SIL", "SPN"),
    *CONSONANTS.split(),
    *(vowel + stress for vowel in VOWELS.split() for stress in ("", "0", "1", "2")),
]
IDS = {symbol: id for id, symbol in enumerate(SYMBOLS)} | dict.fromkeys(["", "SP"], 1)
MAX_SECONDS_APART = 0.1
TOUCHING = 1e-6  # seconds
LOGGED_EVERY = 100


def prepare_recordings(
    folder: Path, ids: Sequence[str], files: Files, num_mels: int, invalid: InvalidItems
) -> Iterator[str]:
    """Write each recording's arrays, with the mel not standardised, and yield its id."""
    for count, id in enumerate(ids, 1):
        try:
            arrays = _utterance(id, files, num_mels)
        except InputError as error:
            invalid.add(str(error))
            continue
        for key, array in arrays.items():
            np.save(folder / f"{id}{ENDINGS[key]}", array)
        if count % LOGGED_EVERY == 0:
            logger.info(f"prepared {count:,} of {len(ids):,} recordings")
        yield id


def _utterance(id: str, files: Files, num_mels: int) -> dict[str, np.ndarray]:
    wav, grid = files[f"{id}.wav".lower()], files.get(f"{id}.textgrid".lower())
    if grid is None:
        raise InputError(f"{wav}: has no {id}.TextGrid; align it, and name that folder too")
    tokens, ends = _phones(grid)
    try:
        sound = audio.read_sound(wav)
    except RuntimeError as error:
        raise InputError(f"{wav}: cannot be read as sound ({error}); copy it again") from None
    seconds = len(sound) / audio.SAMPLE_RATE
    if abs(ends[-1] - seconds) > MAX_SECONDS_APART or len(sound) < audio.FFT_SIZE:
        raise InputError(
            f"{grid}: its phones last {ends[-1]:.2f} s, and {wav.name} {seconds:.2f} s; align again"
        )
    arrays = audio.features(sound, num_mels)
    # Rounding the ends, and not the lengths, keeps the errors from adding up.
    frames = len(arrays["mel"])
    last_frames = np.minimum(np.rint(ends[:-1] * audio.SAMPLE_RATE / audio.HOP), frames)
    return arrays | {
        "tokens": tokens,
        "durations": np.diff([0, *last_frames, frames]).astype(np.int32),
    }


def _phones(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """The ids of a TextGrid's phones, and the second at which each ends."""
    tokens, ends = [], [0.0]
    for number, (start, end, label) in enumerate(_intervals(file), 1):
        if not ends[-1] - TOUCHING <= start <= end:
            raise InputError(
                f"{file}, interval {number}: runs from {start} to {end}; put it in order"
            )
        if label.strip().upper() not in IDS:
            raise InputError(
                f"{file}, interval {number}: the phone {label!r} is not ARPAbet; align with an "
                "ARPAbet dictionary, or give a prepared folder with your own ids"
            )
        if start > ends[-1] + TOUCHING:  # a gap is a silence that was not written out
            tokens.append(IDS["SIL"])
            ends.append(start)
        tokens.append(IDS[label.strip().upper()])
        ends.append(end)
    return np.array(tokens, np.int32), np.array(ends[1:])


def _intervals(file: Path) -> list[tuple[float, float, str]]:
    from praatio.utilities.textgrid_io import parseTextgridStr

    content = file.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))  # Praat may save UTF-16
        lines = [line for line in text.splitlines() if line.strip()]
        # praatio counts on one blank line, after the first two.
        tiers = parseTextgridStr("\n".join([*lines[:2], "", *lines[2:], ""]), True)["tiers"]
        names = [tier["name"] for tier in tiers]
        found = [
            [(float(start), float(end), label) for start, end, label in tier["entries"]]
            for tier in tiers
            if tier["name"].lower().endswith(("phones", "phone"))
        ]
    except Exception as error:  # praatio lets whatever its parsing meets through
        raise InputError(f"{file}: cannot be read as a TextGrid ({error}); save it again") from None
    if len(found) != 1 or not found[0]:
        raise InputError(f"{file}: has the tiers {names}; it needs one named phones")
    return found[0]


def measure(ids: Sequence[str], files: Files) -> Stats:
    """The statistics of some utterances. An exact zero in f0 or energy does not count."""
    rows = {}
    for key in ("mel", "f0", "energy"):
        count, total, squares = 0, np.zeros(()), np.zeros(())
        for id in ids:
            frames = load_array(files[f"{id}{ENDINGS[key]}".lower()]).astype(np.float64)
            frames = frames if key == "mel" else frames[frames != 0]
            count += len(frames)
            total, squares = total + frames.sum(axis=0), squares + np.square(frames).sum(axis=0)
        mean = total / max(count, 1)
        variance = np.maximum(squares / max(count, 1) - mean**2, 0)
        rows[key] = np.array([mean, np.sqrt(variance)], np.float32)
    return Stats(rows)
