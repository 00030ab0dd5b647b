"""`launcher convert PRESET.json [overrides]`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.cli.planning import print_warnings
from launcher.config.overrides import as_text
from launcher.experiment.origin import Origin
from launcher.launch.points import Planner
from launcher.trainer.presets.converting import as_experiment


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launcher convert",
        description="Print a Graphcore preset as a file for DIR/experiment/.",
        allow_abbrev=False,
    )
    parser.add_argument("preset", help="a JSON preset of PopART BERT or FastSpeech2")
    parser.add_argument("overrides", nargs="*", help="changes to make, such as hardware=gpu")
    arguments = parser.parse_args(words)

    planner = Planner(Origin(str(Path.cwd())), is_dry_run=True)
    lines = [f"preset={as_text(arguments.preset)}", *arguments.overrides]
    spec = planner.plan(lines)
    print_warnings(spec.context.warnings)
    for note in spec.context.notes:
        print(f"note: {note}", file=sys.stderr)
    print(as_experiment(planner.composer, lines, spec.config.hardware), end="")
    return 0
