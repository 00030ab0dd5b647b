"""Reading metrics.jsonl, also while it is being written."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from launcher.experiment.files import Tail
from launcher.experiment.run import RunFolder

Line = dict[str, Any]


def parse_lines(texts: Iterable[bytes]) -> Iterator[Line]:
    for text in texts:
        try:
            line = json.loads(text)
        except ValueError:
            continue  # a line that someone mangled should not hide the others
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            yield line


def read_metrics(run: RunFolder) -> list[Line]:
    return list(parse_lines(Tail(run.metrics_file).new_lines()))


def series(lines: Iterable[Line], name: str) -> dict[int, float]:
    """A metric by step. Where it was not finite, it is NaN."""
    values = {
        line["step"]: float("nan") if line[name] is None else line[name]
        for line in lines
        if name in line
    }
    return dict(sorted(values.items()))  # a script may report its steps in any order
