"""`launcher tensors FOLDER [PATTERN]`."""

import argparse
import re
from collections.abc import Iterator, Sequence

from launcher.cli.arguments import count, folder_parser
from launcher.cli.show_tensors import (
    Found,
    as_record,
    plot,
    print_figures,
    print_listing,
    print_values,
)
from launcher.errors import InputError, nearest
from launcher.experiment.files import to_json
from launcher.trainer.debug.settings import REDUCTIONS
from launcher.trainer.debug.tensors import with_numbers_in_order
from launcher.trainer.debug.trial import Trial, create_trial


def main(words: Sequence[str]) -> int:
    arguments = _parser().parse_intermixed_args(words)
    if arguments.plot and (arguments.values or arguments.step is not None):
        raise InputError("--plot: draws a reduction over all steps; leave out --step and --values")
    trial = create_trial(arguments.folder)
    if arguments.mode not in (None, *trial.modes()):
        raise InputError(
            f"--mode={arguments.mode}: was not saved; there are: {', '.join(trial.modes())}"
        )
    found = list(_chosen(trial, arguments))
    if arguments.json:
        for tensor, mode, steps in found:
            for step in steps:
                print(to_json(as_record(trial, tensor, mode, step, arguments.values)), end="")
    elif arguments.plot:
        plot(found, arguments.plot)
    elif arguments.values:
        print_values(found)
    elif arguments.pattern or arguments.step is not None:
        print_figures(found)
    else:
        print_listing(found)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = folder_parser(
        "tensors", "List a run's saved tensors. With a pattern or a step, print their figures."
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


def _chosen(trial: Trial, arguments: argparse.Namespace) -> Iterator[Found]:
    pattern, collection, every = arguments.pattern, arguments.collection, trial.tensor_names()
    if collection and collection not in (known := trial.collections()):
        raise InputError(f"--collection={collection}: was not saved; there are: {', '.join(known)}")
    try:
        regex = f"^{re.escape(pattern)}$" if pattern in every else pattern
        names = trial.tensor_names(regex=regex, collection=collection)
    except re.error as error:
        raise InputError(
            f"{pattern}: is no regular expression ({error}); write .* for any text"
        ) from None
    if every and not names:
        raise InputError(f"{pattern}: matches no tensor; did you mean {nearest(pattern, every)}?")
    modes = [arguments.mode] if arguments.mode else trial.modes()
    saved = sorted({step for mode in modes for step in trial.steps(mode)})
    if arguments.step is not None and arguments.step not in saved:
        close = sorted(sorted(saved, key=lambda step: abs(step - arguments.step))[:2])
        advice = (
            f"the nearest are {' and '.join(map(str, close))}" if close else "nor was any other"
        )
        raise InputError(f"--step={arguments.step}: was not saved; {advice}")
    for tensor in map(trial.tensor, sorted(names, key=with_numbers_in_order)):
        for mode in modes:
            if steps := [step for step in tensor.steps(mode) if arguments.step in (None, step)]:
                yield tensor, mode, steps
