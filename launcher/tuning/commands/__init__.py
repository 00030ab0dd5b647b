"""`launcher tune`."""

from collections.abc import Sequence
from importlib import import_module

from launcher.tuning.address import address_of
from launcher.tuning.commands.flags import parse

# Each subcommand is a function of the same name in one of these.
MODULES = {
    "auto": "measuring",
    "import_configs": "importing",
    "session": "measuring",
    "load_job": "bookkeeping",
    "run": "measuring",
    "status": "status",
    "update_golden": "bookkeeping",
    "export_db": "bookkeeping",
}


def main(words: Sequence[str]) -> int:
    name, arguments = parse(words)
    arguments.db = address_of(arguments.db)
    return getattr(import_module(f"launcher.tuning.commands.{MODULES[name]}"), name)(arguments)
