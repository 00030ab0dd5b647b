"""The samples that an evaluation writes for one utterance: arrays, a picture and audio."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from launcher.tasks.fastspeech2 import audio
from launcher.tasks.fastspeech2.prepared import Stats
from launcher.tasks.protocol import Example

logger = logging.getLogger(__name__)

# From quiet to loud.
COLOURS = np.array([(13, 8, 65), (106, 23, 110), (188, 55, 84), (243, 120, 25), (252, 255, 164)])
ZOOM, TITLE_HEIGHT, MIN_WIDTH = 2, 16, 240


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


def write_picture(file: Path, mels: Mapping[str, np.ndarray]) -> None:
    """Draw mel spectrograms [frames, bins] one above the other. The first sets the colours."""
    from PIL import Image, ImageDraw

    first = next(iter(mels.values()))
    levels = np.linspace(np.percentile(first, 1), first.max(), len(COLOURS))
    width = max(ZOOM * max(map(len, mels.values())), MIN_WIDTH)
    height = TITLE_HEIGHT + ZOOM * first.shape[1]
    page = Image.new("RGB", (width, height * len(mels)), "white")
    for row, (title, mel) in enumerate(mels.items()):
        zoomed = np.nan_to_num(mel).T[::-1].repeat(ZOOM, axis=0).repeat(ZOOM, axis=1)
        pixels = np.stack([np.interp(zoomed, levels, channel) for channel in COLOURS.T], axis=-1)
        ImageDraw.Draw(page).text((2, row * height + 2), title, fill="black")
        if len(mel):
            page.paste(Image.fromarray(pixels.astype(np.uint8)), (0, row * height + TITLE_HEIGHT))
    page.save(file)
