"""The entry point, and the exit statuses."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from launcher.errors import InputError, RunError

# Each is a module of this package with a `main(arguments) -> int`, imported only when used.
COMMANDS = {
    "plan": "check and show what would run",
    "resume": "continue an experiment or one of its runs",
}


def run(arguments: Sequence[str]) -> int:
    has_command = bool(arguments) and arguments[0] in COMMANDS
    command = import_module(f"launcher.cli.{arguments[0] if has_command else 'launch'}")
    try:
        return command.main(arguments[has_command:])
    except InputError as error:
        count = len(error.problems)
        print(f"launcher: {count} problem{'s' if count > 1 else ''}", file=sys.stderr)
        for problem in error.problems:
            print(f"  {problem}", file=sys.stderr)
        return 2
    except RunError as error:
        print(f"launcher: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def main() -> None:
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `launcher plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)
