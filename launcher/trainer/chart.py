"""A curve in the terminal, drawn with Braille dots."""

from collections.abc import Callable

BRAILLE = 0x2800
# The bit of each dot in a character, by row and column.
DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))


def chart(
    curve: Callable[[int], float],
    steps: int,
    end_label: str,
    width: int,
    start_label: str = "0",
    from_zero: bool = True,
) -> list[str]:
    columns = 2 * width
    values = [curve(round(column * (steps - 1) / (columns - 1))) for column in range(columns)]
    bottom = 0 if from_zero else min(values)
    span = max(values) - bottom or 1.0
    height = 6 if min(values) < max(values) else 1
    levels = [round((1 - (value - bottom) / span) * (4 * height - 1)) for value in values]

    cells = [[BRAILLE] * width for _ in range(height)]
    for column, level in enumerate(levels):
        # Joining each point to the one before shows a jump as a line.
        before = levels[max(column - 1, 0)]
        for row in range(min(level, before), max(level, before) + 1):
            cells[row // 4][column // 2] |= DOTS[row % 4][column % 2]

    labels = {height - 1: f"{bottom:.3g}", 0: f"{max(values):.3g}"}
    lines = [f"{labels.get(n, ''):>9} │{''.join(map(chr, row))}" for n, row in enumerate(cells)]
    return [
        *lines,
        f"{'':9} └{'─' * width}",
        f"{'':11}{start_label}{end_label:>{width - len(start_label)}}",
    ]
