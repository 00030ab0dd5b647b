"""What an evaluation leaves of one utterance, to look at and to listen to."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from launcher.tasks.fastspeech2 import audio
from launcher.tasks.fastspeech2.pictures import write_picture
from launcher.tasks.fastspeech2.prepared import Stats
from launcher.tasks.protocol import Example

logger = logging.getLogger(__name__)


def write_sample(
    folder: Path, name: str, example: Example, decoded: dict[str, Any], stats: Stats | None
) -> None:
    true_frames, own_frames = decoded["frames"]
    mels = {
        "target": example["mel"][:true_frames],
        "guided": decoded["mel"][0, :true_frames],
        "synthesized": decoded["mel"][1, :own_frames],
    }
    mels = {key: stats.raw("mel", mel) if stats else mel for key, mel in mels.items()}
    arrays = {f"{key}_mel": mel for key, mel in mels.items()}
    for key, array in decoded["seen"].items():
        length = example["length"] if key.startswith("encoder") else own_frames
        arrays[key] = array[..., :length, :length] if "attentions" in key else array[:, :length]
    np.savez(folder / f"{name}.npz", **arrays)

    if not audio.has_extra():
        logger.warning("%s: writing its picture and audio %s", name, audio.NEEDS_EXTRA)
        return
    write_picture(folder / f"{name}.png", mels)
    for key in ("guided", "synthesized"):
        audio.write_sound(folder / f"{name}-{key}.wav", mels[key])
