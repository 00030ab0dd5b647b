"""The flags that several commands share."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.config.app_command import read_command, split_at_dashes
from launcher.config.app_lines import as_app_line
from launcher.config.override_lines import key_of
from launcher.experiment.origin import Origin
from launcher.wording import SECONDS_IN


def config_parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        help="group=option or key=value, as in Hydra; after --, the command of your own Hydra app",
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="a folder of your own options; they win over built-in ones",
    )
    parser.add_argument(
        "-cn", "--config-name", default="config", metavar="NAME", help="another top-level config"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over the values")
    parser.add_argument("--zip", action="store_true", help="pair up the values of all swept keys")
    parser.add_argument(
        "--zip-keys",
        action="append",
        default=[],
        type=lambda keys: [key.strip() for key in keys.split(",")],
        metavar="KEY,KEY",
        help="pair up the values of these keys, and cross the pairs with the rest",
    )
    parser.add_argument(
        "--skip-invalid", action="store_true", help="leave out the points that have problems"
    )
    return parser


def parse_launch(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """The overrides of a Hydra app that follows `--` join the launcher's own."""
    own, following = split_at_dashes(words)
    arguments = parser.parse_intermixed_args(own)
    if following is not None:
        command = read_command(following)
        arguments.app_command = command.words
        arguments.overrides += command.lines
        arguments.multirun |= command.is_multirun
        keys = set(map(key_of, command.lines))
        arguments.zip_keys = [
            [as_app_line(key) if as_app_line(key) in keys else key for key in group]
            for group in arguments.zip_keys
        ]
    return arguments


def folder_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"launcher {command}", description=description, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="an experiment's folder, or one run's")
    return parser


def add_continuing_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--failed", action="store_true", help="try the failed runs again too")
    parser.add_argument(
        "--adopt", action="store_true", help="continue although code or input files have changed"
    )


def add_launching_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--restart", action="store_true", help="start named runs over, and set the old ones aside"
    )
    parser.add_argument(
        "--resume-at",
        action="append",
        default=[],
        nargs=2,
        metavar=("STEPS", "OVERRIDES"),
        help="stop after so many steps, or at the `end`, and resume with these overrides",
    )


def add_ranking_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sort", metavar="METRIC", help="rank by this, in place of the objective")
    parser.add_argument("--goal", choices=["min", "max"], help="whether less or more is better")


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} should be a whole number, 0 or more")
    return int(text)


def age(text: str) -> float:
    """The seconds in a time such as 36h."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text} should be a time such as 30m, 12h, 7d or 2w")
    return float(found[1]) * SECONDS_IN[found[2]]


def is_confirmed(question: str) -> bool:
    """Without a terminal, the answer is no."""
    if not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def origin_of(arguments: argparse.Namespace) -> Origin:
    folders = (str(folder.expanduser().resolve()) for folder in arguments.config_dir)
    name, command = arguments.config_name, vars(arguments).get("app_command", ())
    return Origin(str(Path.cwd()), tuple(folders), name, app_command=command)
