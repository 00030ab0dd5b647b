"""`launcher tensors FOLDER [PATTERN]`."""

import argparse
from collections.abc import Sequence

from launcher.cli.arguments import count, folder_parser
from launcher.cli.tables import cell, console, table
from launcher.errors import InputError
from launcher.experiment.files import to_json
from launcher.trainer.debug import display
from launcher.trainer.debug.settings import REDUCTIONS
from launcher.trainer.debug.trial import create_trial


def main(words: Sequence[str]) -> int:
    arguments = _parser().parse_intermixed_args(words)
    if arguments.plot and (arguments.values or arguments.step is not None):
        raise InputError("--plot: draws a reduction over all steps; leave out --step and --values")
    trial = create_trial(arguments.folder)
    filters = arguments.pattern, arguments.collection, arguments.mode, arguments.step
    found = list(display.find_tensors(trial, *filters))
    if arguments.json:
        for tensor, mode, steps in found:
            for step in steps:
                record = display.as_record(trial, tensor, mode, step, arguments.values)
                print(to_json(record), end="")
    elif arguments.plot:
        for title, lines in display.plots(found, arguments.plot, console.width):
            console.print(title, style="bold")
            console.print("\n".join([*lines, ""]), soft_wrap=True)
    elif arguments.values:
        for text in display.values_as_text(found):
            print(text)
    elif arguments.pattern or arguments.step is not None:
        headings, rows = display.reductions_table(found)
        console.print(table(headings, ([*row[:3], *map(cell, row[3:])] for row in rows)))
    else:
        console.print(table(*display.listing(found)))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = folder_parser(
        "tensors", "List a run's saved tensors. With a pattern or a step, print their reductions."
    )
    parser.add_argument("pattern", nargs="?", help="a name, or a regular expression for some")
    parser.add_argument("--collection", metavar="NAME", help="only those saved for this one")
    parser.add_argument("--mode", type=str.upper, choices=["TRAIN", "EVAL", "PREDICT"])
    parser.add_argument("--step", type=count, metavar="N", help="only this step of its mode")
    parser.add_argument("--values", action="store_true", help="print whole tensors too")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="one object per name, mode and step")
    form.add_argument(
        "--plot", choices=REDUCTIONS, metavar="REDUCTION", help="draw this over the steps"
    )
    return parser
