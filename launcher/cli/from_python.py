"""The process that `launcher.run` starts: `python -m launcher.cli.from_python FILE WORDS...`.

It launches as the command does, and writes the experiment's folder or the error into the file.
"""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.cli.arguments import origin_of, parse_launch
from launcher.cli.launch import is_for_hydra, launch, launch_parser, options_of
from launcher.cli.main import COMMANDS, prepared_words
from launcher.cli.planning import plan_command
from launcher.errors import InputError, RunError
from launcher.experiment.files import to_json
from launcher.launch.points import Planner


def launch_experiment(typed: Sequence[str]) -> Path:
    words = prepared_words("launch", typed)
    refusal = InputError(
        "launcher.run: starts runs, and takes no other command, no --help, --cfg or --resume-at, "
        "and no hydra.* key; type those in a shell"
    )
    if ("--" not in words and is_for_hydra(words)) or set(words[:1]) & COMMANDS.keys():
        raise refusal
    arguments = parse_launch(launch_parser(), words)
    if arguments.help or arguments.cfg or arguments.resolve or arguments.resume_at:
        raise refusal
    planner = Planner(origin_of(arguments))
    request = plan_command(planner, arguments)
    return launch(planner, request, ["launcher", *words], options_of(arguments)).experiment.path


def main(file: str, *words: str) -> None:
    answer: dict[str, object]
    try:
        answer = {"folder": str(launch_experiment(words))}
    except InputError as error:
        answer = {"problems": error.problems}
    except RunError as error:
        answer = {"failure": str(error)}
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    Path(file).write_text(to_json(answer), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
