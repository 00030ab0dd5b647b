"""Mel spectrograms, one above the other, as a PNG."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

# From quiet to loud.
COLOURS = np.array([(13, 8, 65), (106, 23, 110), (188, 55, 84), (243, 120, 25), (252, 255, 164)])
ZOOM, TITLE_HEIGHT, LEAST_WIDTH = 2, 16, 240


def write_picture(file: Path, mels: Mapping[str, np.ndarray]) -> None:
    """Each is [frames, bins]. The first decides the range of the colours."""
    from PIL import Image, ImageDraw

    first = next(iter(mels.values()))
    levels = np.linspace(np.percentile(first, 1), first.max(), len(COLOURS))
    width = max(ZOOM * max(map(len, mels.values())), LEAST_WIDTH)
    height = TITLE_HEIGHT + ZOOM * first.shape[1]
    page = Image.new("RGB", (width, height * len(mels)), "white")
    for row, (title, mel) in enumerate(mels.items()):
        zoomed = np.nan_to_num(mel).T[::-1].repeat(ZOOM, axis=0).repeat(ZOOM, axis=1)
        pixels = np.stack([np.interp(zoomed, levels, channel) for channel in COLOURS.T], axis=-1)
        ImageDraw.Draw(page).text((2, row * height + 2), title, fill="black")
        if len(mel):
            page.paste(Image.fromarray(pixels.astype(np.uint8)), (0, row * height + TITLE_HEIGHT))
    page.save(file)
