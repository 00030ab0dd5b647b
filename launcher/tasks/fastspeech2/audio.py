"""Between sound and features, with upstream's settings for LJSpeech."""

import fcntl
import functools
import importlib.util
import os
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import numpy as np

from launcher.errors import needs_extra

SAMPLE_RATE, FFT_SIZE, HOP = 22_050, 1024, 256
LOWEST_MEL_HZ, HIGHEST_MEL_HZ = 80, 7600
LOWEST_PITCH_HZ, HIGHEST_PITCH_HZ = 65, 600
SILENCE = 1e-10
GRIFFIN_LIM_ROUNDS = 32

NEEDS_EXTRA = needs_extra("audio")


def has_extra() -> bool:
    return all(importlib.util.find_spec(name) for name in ("librosa", "praatio", "PIL"))


@functools.cache
def _librosa() -> ModuleType:
    """librosa, loaded by one process at a time.

    If two fill Numba's cache at once, as a sweep's workers would, every later use of that install
    can end in a segmentation fault (numba/numba#10128).
    """
    import librosa  # which loads its parts only when they are asked for

    # NFS locks only files that are open for writing, and some file systems lock none.
    with Path(librosa.__file__).open(
        "r+b" if os.access(librosa.__file__, os.W_OK) else "rb"
    ) as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        for part in ("audio", "pitch", "spectrum"):
            importlib.import_module(f"librosa.core.{part}")
    return librosa


def _mel_filters(num_mels: int) -> np.ndarray:
    return _librosa().filters.mel(
        sr=SAMPLE_RATE, n_fft=FFT_SIZE, n_mels=num_mels, fmin=LOWEST_MEL_HZ, fmax=HIGHEST_MEL_HZ
    )


def read_sound(file: Path) -> np.ndarray:
    """A file's samples, in mono at `SAMPLE_RATE`."""
    import soundfile

    channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return _librosa().resample(channels.mean(axis=1), orig_sr=rate, target_sr=SAMPLE_RATE)


def features(sound: np.ndarray, num_mels: int) -> dict[str, np.ndarray]:
    """By frame: the log10 mel spectrum, the pitch in Hz (0 if unvoiced), and the energy."""
    librosa = _librosa()
    magnitudes = np.abs(librosa.stft(sound, n_fft=FFT_SIZE, hop_length=HOP, pad_mode="reflect"))
    f0, _, _ = librosa.pyin(
        sound,
        fmin=LOWEST_PITCH_HZ,
        fmax=HIGHEST_PITCH_HZ,
        sr=SAMPLE_RATE,
        frame_length=FFT_SIZE,
        hop_length=HOP,
        resolution=0.25,  # semitones; the time taken grows with the square of their number
        fill_na=0.0,
    )
    return {
        "mel": np.log10(np.maximum(_mel_filters(num_mels) @ magnitudes, SILENCE)).T,
        "f0": f0.astype(np.float32),
        "energy": np.linalg.norm(magnitudes, axis=0),
    }


def write_sound(file: Path, mel: np.ndarray) -> None:
    """Write the sound of a log10 mel spectrum [frames, bins], by Griffin-Lim."""
    import soundfile

    # An untrained model may give anything, and no frames at all.
    loudness = 10 ** np.minimum(np.nan_to_num(mel), 2).T
    loudness = np.pad(loudness, [(0, 0), (0, max(FFT_SIZE // HOP + 1 - len(mel), 1))])
    magnitudes = np.maximum(np.linalg.pinv(_mel_filters(mel.shape[1])) @ loudness, SILENCE)
    sound = _librosa().griffinlim(
        magnitudes, n_iter=GRIFFIN_LIM_ROUNDS, hop_length=HOP, random_state=0
    )
    soundfile.write(file, sound / max(np.abs(sound).max(), 1), SAMPLE_RATE, "PCM_16")
