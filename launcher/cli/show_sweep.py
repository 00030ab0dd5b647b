"""A sweep's plan, for people to read."""

from collections.abc import Mapping

from launcher.cli.planning import PlannedCommand
from launcher.cli.tables import cell, console, table
from launcher.config.app_lines import as_typed
from launcher.config.sweep import key_of
from launcher.launch.points import Point
from launcher.wording import counted

MAX_ROWS = 100


def show_sweep(request: PlannedCommand, memory: Mapping[str | None, object]) -> None:
    points = request.planned.points
    keys = dict.fromkeys(filter(None, (point.spec.program_key for point in points)))
    programs = {key: str(number) for number, key in enumerate(keys, 1)}
    swept = dict.fromkeys(key_of(line) for point in points for line in point.swept)

    columns = dict.fromkeys(name for point in points[:MAX_ROWS] for name in point.spec.summary())

    def row(point: Point) -> list[str]:
        summary, key = point.spec.summary(), point.spec.program_key
        chosen = {key_of(line): line.partition("=")[2] for line in point.swept}
        cells = [cell(chosen[name]) if name in chosen else "" for name in swept]
        cells += [programs.get(key or "", "")] if programs else []
        cells += [summary.get(name, "") for name in columns]
        return [*cells, *([str(memory[key])] if memory else []), point.name]

    headings = [*map(as_typed, swept), *(["program"] if programs else []), *columns]
    console.print(
        table([*headings, *(["memory"] if memory else []), "run"], map(row, points[:MAX_ROWS]))
    )
    if points[MAX_ROWS:]:
        print(f"and {len(points) - MAX_ROWS:,} more; --json prints them all")
    for note in dict.fromkeys(note for point in points for note in point.spec.notes):
        console.print(f"note: {note}", style="yellow", soft_wrap=True)
    if request.is_search:
        trials = points[0].config.search.trials
        print(f"a search of {trials:,} trials; the points above, its ends and choices, are valid")
        return
    duplicates, workers = request.planned.duplicates, points[0].config.cluster.local_workers
    print(
        counted(len(points), "point")
        + (f", {counted(len(programs), 'program')} to compile" if programs else "")
        + (f", {workers} at a time" if workers > 1 else "")
        + (f", and {counted(duplicates, 'duplicate')} left out" if duplicates else "")
    )
