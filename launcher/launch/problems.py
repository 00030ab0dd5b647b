"""The problems of a sweep, each told once, with the points that have it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from launcher.config.app_lines import as_typed
from launcher.wording import counted

# The lines that a sweep chose for a point.
Chosen = tuple[str, ...]

MAX_PROBLEMS = 40
MAX_NAMED = 8


class Problems:
    def __init__(self) -> None:
        self._all: dict[Chosen, None] = {}
        self._having: defaultdict[str, dict[Chosen, None]] = defaultdict(dict)

    def __bool__(self) -> bool:
        return bool(self._having)

    def add(self, point: Chosen, problems: Iterable[str]) -> None:
        """Sound points are added too, so that a problem can be pinned on what sets it apart."""
        point = tuple(map(as_typed, point))
        self._all[point] = None
        for problem in problems:
            self._having[problem][point] = None

    @property
    def points(self) -> list[Chosen]:
        invalid = {point for points in self._having.values() for point in points}
        return [point for point in self._all if point in invalid]

    def describe(self) -> list[str]:
        if len(self._all) == 1 and not any(self._all):
            return list(self._having)
        shown = list(self._having.items())[:MAX_PROBLEMS]
        texts = [f"{problem}\n    in {self._name(list(points))}" for problem, points in shown]
        more = len(self._having) - len(shown)
        return [*texts, f"and {more:,} more problems"] if more else texts

    def _name(self, points: Sequence[Chosen]) -> str:
        if len(points) == len(self._all) > 1:
            return "every point"
        common = [line for line in points[0] if all(line in point for point in points)]
        if len(points) > 1 and len(points) == sum(set(common) <= set(p) for p in self._all):
            return f"the {len(points):,} points with {' '.join(common)}"
        named = "; ".join(" ".join(point) for point in points[:MAX_NAMED])
        more = f"; and {len(points) - MAX_NAMED:,} more" if points[MAX_NAMED:] else ""
        return f"{counted(len(points), 'point')}: {named}{more}"
