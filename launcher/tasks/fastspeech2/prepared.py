"""Utterances in upstream's prepared layout: a few .npy files for each."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from launcher.config.json_files import read_json_object
from launcher.errors import InputError
from launcher.tasks.protocol import Example

STATS_VERSION = 1

# Each array, with what its file's name has after the utterance's id.
ENDINGS = {
    "tokens": "-ids.npy",
    "durations": "-durations.npy",
    "mel": "-norm-feats.npy",
    "f0": "-raw-f0.npy",
    "energy": "-raw-energy.npy",
}
STATS_FILES = {"mel": "stats.npy", "f0": "stats_f0.npy", "energy": "stats_energy.npy"}
ID_LISTS = {"train": "train_utt_ids.npy", "eval": "valid_utt_ids.npy"}

# A data set's files, by their names in lower case.
Files = Mapping[str, Path]


def load_array(file: Path, mmap_mode: Any = None) -> np.ndarray:
    try:
        return np.load(file, mmap_mode)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{file}: cannot be read as an array ({error}); make it again") from None


@dataclass(frozen=True)
class Stats:
    """The mean in row 0 and the standard deviation in row 1, of mel (by bin), f0 and energy."""

    rows: Mapping[str, np.ndarray]

    @classmethod
    def of_prepared(cls, files: Files) -> Self:
        if missing := [name for name in STATS_FILES.values() if name not in files]:
            raise InputError(f"task: the prepared folder lacks {missing[0]}; name the whole folder")
        return cls({key: load_array(files[name]) for key, name in STATS_FILES.items()})

    @classmethod
    def read(cls, file: Path) -> Self:
        content = read_json_object(file)
        if content.get("format_version") != STATS_VERSION or not STATS_FILES.keys() <= set(content):
            raise InputError(f"{file}: is no stats.json that this release reads; name a run's own")
        return cls({key: np.array(content[key], np.float32) for key in STATS_FILES})

    def write(self, file: Path) -> None:
        rows = {key: array.tolist() for key, array in self.rows.items()}
        file.write_text(json.dumps({"format_version": STATS_VERSION, **rows}))

    def standardised(self, key: str, values: np.ndarray) -> np.ndarray:
        mean, deviation = self.rows[key]
        return (values - mean) / np.where(deviation > 0, deviation, 1)

    def raw(self, key: str, values: np.ndarray) -> np.ndarray:
        mean, deviation = self.rows[key]
        return values * deviation + mean


def token_averages(frames: np.ndarray, is_counted: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """The mean of each token's counted frames, or 0 if it has none."""
    owners = np.repeat(np.arange(len(durations)), durations)[is_counted]
    sums = np.bincount(owners, frames[is_counted], len(durations))
    return sums / np.maximum(np.bincount(owners, minlength=len(durations)), 1)


@dataclass(frozen=True)
class Shapes:
    tokens: int
    frames: int
    num_mels: int
    vocab_size: int

    def problems(self, id: str, files: Files) -> Iterator[str]:
        paths = {key: files.get(f"{id}{ending}".lower()) for key, ending in ENDINGS.items()}
        if missing := [ENDINGS[key] for key, path in paths.items() if path is None]:
            yield f"{id}{missing[0]}: is listed, but is not in the folder; add it"
            return
        try:
            arrays = {key: load_array(path) for key, path in paths.items() if path}
        except InputError as error:
            yield from error.problems
            return
        for key, problem in self._faults(arrays):
            yield f"{paths[key]}: {problem}"

    def _faults(self, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[str, str]]:
        for key, array in arrays.items():
            is_numeric = array.dtype.kind in "iuf" and np.isfinite(array).all()
            if array.ndim != 1 + (key == "mel") or not array.size or not is_numeric:
                yield key, f"should hold finite numbers, and has {array.dtype}{list(array.shape)}"
                return
        tokens, durations, (frames, bins) = (
            arrays["tokens"],
            arrays["durations"],
            arrays["mel"].shape,
        )
        if bins != self.num_mels:
            yield "mel", f"has {bins} bins; set task.model.num_mels={bins}"
        if len(durations) != len(tokens) or durations.min() < 0 or (durations % 1).any():
            yield "durations", f"should hold a count of frames for each of the {len(tokens)} tokens"
        if durations.sum() != frames:
            yield (
                "durations",
                f"sum to {durations.sum()}, and the mel has {frames} frames; align again",
            )
        for key in ("f0", "energy"):
            if len(arrays[key]) != frames:
                yield key, f"has {len(arrays[key])} frames, and the mel has {frames}; make it again"
        if tokens.min() < 0 or tokens.max() >= self.vocab_size:
            yield (
                "tokens",
                f"has ids from {tokens.min()} to {tokens.max()}; see task.model.vocab_size",
            )
        if len(tokens) > self.tokens:
            yield "tokens", f"has {len(tokens)} tokens; raise task.sequence_length={self.tokens}"
        if frames > self.frames:
            yield "mel", f"has {frames} frames; raise task.max_frames={self.frames}"

    def padded(self, arrays: Mapping[str, np.ndarray]) -> Example:
        """An utterance as an example of fixed shapes. Its f0 and energy are given by token."""

        def pad(key: str, length: int, dtype: type) -> np.ndarray:
            array: np.ndarray = np.zeros((length, *arrays[key].shape[1:]), dtype)
            array[: len(arrays[key])] = arrays[key]
            return array

        return {
            "length": np.int32(len(arrays["tokens"])),
            **{key: pad(key, self.tokens, np.int32) for key in ("tokens", "durations")},
            **{key: pad(key, self.tokens, np.float32) for key in ("f0", "energy")},
            "mel": pad("mel", self.frames, np.float32),
        }


@dataclass(frozen=True)
class Utterances:
    ids: Sequence[str]
    files: Files
    stored: Stats | None  # what the mel files are standardised with
    stats: Stats  # what the model's inputs are
    shapes: Shapes

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Example:
        id = self.ids[index]
        arrays = {key: load_array(self.files[f"{id}{end}".lower()]) for key, end in ENDINGS.items()}
        mel = self.stored.raw("mel", arrays["mel"]) if self.stored else arrays["mel"]
        arrays["mel"], durations = (
            self.stats.standardised("mel", mel),
            arrays["durations"].astype(int),
        )
        for key in ("f0", "energy"):
            frames = self.stats.standardised(key, arrays[key])
            arrays[key] = token_averages(frames, arrays[key] != 0, durations)
        return self.shapes.padded(arrays)
