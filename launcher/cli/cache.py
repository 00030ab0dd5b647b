"""`launcher cache [FOLDER]`."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from launcher.cli.arguments import age, is_confirmed
from launcher.cli.tables import console, table
from launcher.config.inputs import home_cache_dir
from launcher.config.values import format_bytes
from launcher.errors import InputError
from launcher.experiment import cache_folder
from launcher.experiment.cache_folder import Entry
from launcher.wording import short_duration


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launcher cache",
        description="Show the size of the cache, or delete what has not been used for a while.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", nargs="?", type=Path, help="a cache_dir other than the default")
    parser.add_argument("--prune", action="store_true", help="delete the old entries")
    parser.add_argument(
        "--older-than", type=age, default="30d", metavar="AGE", help="unused for so long; 30d"
    )
    parser.add_argument("-y", "--yes", action="store_true", help="delete without asking")
    arguments = parser.parse_args(words)
    if arguments.folder and not arguments.folder.is_dir():
        raise InputError(f"{arguments.folder}: there is no such folder; check the path")
    if arguments.yes and not arguments.prune:
        raise InputError("--yes: does nothing without --prune; add that")

    folder = (arguments.folder or Path(home_cache_dir())).expanduser().absolute()
    entries, limit = list(cache_folder.entries(folder)), time.time() - arguments.older_than
    in_use_since = cache_folder.in_use_since(folder)
    old = [each for each in entries if each.last_used < min(limit, in_use_since)]
    print(f"{folder} holds {_size(entries)}")
    if entries:
        unused = f"unused for {short_duration(arguments.older_than)}"
        kinds = dict.fromkeys(each.kind for each in entries)
        rows = ([kind, *_cells(entries, kind), *_cells(old, kind)] for kind in kinds)
        console.print(table(["", "entries", "size", unused, "size"], rows))
    if held := [each for each in entries if in_use_since <= each.last_used < limit]:
        print(f"{_size(held)} more are as old, and stay since a live run may be using them")

    if not arguments.prune:
        print("--prune deletes the unused entries\n" * bool(old), end="")
    elif not old:
        print("There is nothing to prune.")
    elif arguments.yes or is_confirmed(f"Delete {_size(old)}?"):
        try:
            print(f"Freed {_size(list(cache_folder.remove(folder, old)))}.")
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be deleted ({error.strerror})") from None
    else:
        print("Nothing was deleted. Add --yes to prune without being asked.")
    return 0


def _size(entries: Sequence[Entry]) -> str:
    return format_bytes(sum(each.size for each in entries))


def _cells(entries: Sequence[Entry], kind: str) -> list[str]:
    own = [each for each in entries if each.kind == kind]
    return [f"{len(own):,}", _size(own)]
