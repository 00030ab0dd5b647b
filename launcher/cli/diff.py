"""`launcher diff RUN RUN`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from launcher.apps.protocol import plan_stored
from launcher.cli.tables import console, shown_path, table
from launcher.config.values import for_json, format_value
from launcher.experiment.differences import Ingredients, differences, patch
from launcher.experiment.files import to_json
from launcher.experiment.finding import reading
from launcher.experiment.folder import Experiment
from launcher.experiment.results import read_results


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launcher diff",
        description="Show how two runs differ in config, code, inputs and packages.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs=2, type=Path, metavar="RUN", help="or an experiment of one")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(words)

    one, other = map(_ingredients, arguments.runs)
    sections = differences(one, other)
    patches = {name: patch(one, other, name) for name in sections["code"]}
    if arguments.json:
        lists = {title: {k: list(x) for k, x in rows.items()} for title, rows in sections.items()}
        texts = {name: "\n".join(lines) for name, lines in patches.items() if lines}
        print(to_json(for_json(lists) | {"patches": texts}), end="")
        return 0

    print(f"a: {shown_path(one.result.run.path)}\nb: {shown_path(other.result.run.path)}")
    for title, rows in sections.items():
        if rows:
            cells = ([_in_full(x) for x in (name, *pair)] for name, pair in rows.items())
            console.print(table([title, "a", "b"], cells))
        else:
            print(f"{title}: the same")
    for name, lines in patches.items():
        missing = f"{name}: is not shown, since it holds secrets or no snapshot or commit has it"
        for line in [missing] if lines is None else lines:
            print(line)
    return 0


def _ingredients(folder: Path) -> Ingredients:
    experiment, run = Experiment.find_one(folder)
    with reading(experiment):
        (result,) = read_results([run])
        inputs = plan_stored(run.config()).inputs(result.provenance.origin.working_dir)
        return Ingredients.of(result, inputs)


def _in_full(value: object) -> str:
    """Unrounded, since two values may differ only in their last digit."""
    text = format_value(value)
    return text if text.isprintable() and text.strip() else repr(text)
