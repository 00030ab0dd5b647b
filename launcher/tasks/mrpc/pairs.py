"""Reading sentence pairs: five columns between tabs, in which quotes are ordinary characters."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import InputError
from launcher.tasks.preparing import InvalidItems
from launcher.tasks.text_files import read_lines

UNLABELLED = -1
LABEL, INDEX, FIRST, SECOND = "quality", "index", "#1 string", "#2 string"
USUAL_COLUMNS = [LABEL, "#1 id", "#2 id", FIRST, SECOND]
MAX_TITLE_ROWS = 10
LABELS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1}
QUOTED = re.compile(r'"([^"]|"")*"')


@dataclass(frozen=True)
class Pair:
    index: int  # the file's own, or else the row's place among the pairs
    label: int
    first: str
    second: str


def read_pairs(file: Path, needs_labels: bool, invalid: InvalidItems) -> Iterator[Pair]:
    lines = enumerate(read_lines(file), 1)
    rows = [(number, _cells(line)) for number, line in lines if line.strip()]
    columns, rows = _split_header(file, rows)
    if needs_labels and LABEL not in columns:
        raise InputError(f"{file}: has no Quality column to train on; name it in task.eval_files")
    # The header comes again where two files were joined.
    rows = [row for row in rows if [cell.lower() for cell in row[1]] != columns]
    for place, (number, cells) in enumerate(rows):
        row = dict(zip(columns, cells, strict=False))
        if len(cells) < len(columns) or any(cells[len(columns) :]):
            problem = f"has {len(cells)} cells, not {len(columns)}; put one tab between each two"
        elif row.get(LABEL, "0") not in LABELS:
            problem = f"the label is {row[LABEL]!r}; write 0 or 1"
        elif not row.get(INDEX, "0").isdecimal():
            problem = f"the index is {row[INDEX]!r}; write a whole number"
        elif not (row[FIRST] and row[SECOND]):
            problem = "a sentence is empty; fill it in"
        else:
            index, label = int(row.get(INDEX, place)), LABELS.get(row.get(LABEL, ""), UNLABELLED)
            yield Pair(index, label, row[FIRST], row[SECOND])
            continue
        invalid.add(f"{file}, line {number}: {problem}")


def _cells(line: str) -> list[str]:
    cells = [cell.strip(" \ufeff\n") for cell in line.split("\t")]
    # No sentence looks like this, unless a spreadsheet has quoted it or the whole row.
    is_row_quoted = QUOTED.fullmatch(cells[0])
    return [
        cell[1:-1].replace('""', '"')
        if (is_row_quoted or '""' in cell) and QUOTED.fullmatch(cell)
        else cell
        for cell in cells
    ]


Rows = list[tuple[int, list[str]]]


def _split_header(file: Path, rows: Rows) -> tuple[list[str], Rows]:
    """The columns' names, and the rows below them. What stands above a header is a title."""
    for place, (_, cells) in enumerate(rows[:MAX_TITLE_ROWS]):
        if {FIRST, SECOND} <= set(names := [cell.lower() for cell in cells]):
            return "\t".join(names).rstrip().split("\t"), rows[place + 1 :]
        if len(cells) == len(USUAL_COLUMNS) and cells[0] in LABELS:
            return USUAL_COLUMNS, rows
    raise InputError(
        f"{file}, line {rows[0][0] if rows else 1}: should be the header Quality (or index), "
        "#1 ID, #2 ID, #1 String, #2 String, with tabs between them; save the file that way"
    )
