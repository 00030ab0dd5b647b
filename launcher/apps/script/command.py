"""The command line of `task=script`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.apps.script.settings import ScriptSettings, as_typed
from launcher.config.override_lines import override_value
from launcher.config.resolvers import with_folder
from launcher.config.secrets import as_from_variables, missing_secrets, revealed
from launcher.config.typed_text import Bare
from launcher.config.values import format_value, leaves, map_leaves
from launcher.errors import refuse


def script_command(settings: ScriptSettings) -> list[str]:
    """The command to show, which has references in place of secrets and of the run's folder."""
    return _joined(
        settings, list(settings.command), as_typed(settings.args, settings.args_as_typed)
    )


def command_to_run(settings: ScriptSettings, run_dir: Path) -> list[str]:
    refuse_missing_secrets(settings)

    def filled_in(_: str, value: Any) -> Any:
        is_text = isinstance(value, str) and not isinstance(value, Bare)
        return with_folder(value, run_dir) if is_text else value

    command = [with_folder(word, run_dir) for word in settings.command]
    args = map_leaves(filled_in, as_typed(settings.args, settings.args_as_typed))
    revealed_command, revealed_args = revealed(command, "task.command"), revealed(args, "task.args")
    if settings.arg_style == "flags":
        return _joined(settings, revealed_command, revealed_args)
    # Hydra writes its overrides into a file, so it is left to read the secrets' variables itself.
    program = _index_of_the_program(command)
    for index, word in enumerate(command):
        if index > program and "=" in word and not word.startswith("-"):
            revealed_command[index] = as_from_variables(word)
    return _joined(settings, revealed_command, args)


def _index_of_the_program(command: list[str]) -> int:
    """Where the program stands. A `NAME=value` before it sets a variable, and is no override."""
    starts = (n for n, word in enumerate(command) if re.fullmatch(r"-m|[^=]*\.(py|sh|bash)", word))
    is_direct = not any(re.fullmatch(r"(.*/)?env|-[a-z]*[ce]|--env", word) for word in command)
    return next(starts, 0 if is_direct else len(command))


def refuse_missing_secrets(settings: ScriptSettings) -> None:
    refuse(missing_secrets({"task": {"command": list(settings.command), "args": settings.args}}))


def _joined(settings: ScriptSettings, command: list[str], args: dict[str, Any]) -> list[str]:
    as_words = _as_flags if settings.arg_style == "flags" else _as_override
    words = [*command, *(word for key, value in leaves(args) for word in as_words(key, value))]
    if settings.arg_style == "hydra" and not any("hydra.run.dir=" in word for word in words):
        # Hydra names its folder by the second, which points that run side by side would share.
        words.append("hydra.run.dir=${oc.env:LAUNCHER_RUN_DIR}/hydra")
    return words


def _as_flags(key: str, value: Any) -> Iterator[str]:
    """An argument as argparse flags. The equals sign keeps a value such as -x from being one."""
    flag = key if key.startswith("-") else f"--{key}"
    if value is True:
        yield flag
    elif isinstance(value, list):
        yield from (flag, *map(format_value, value))
    elif value is not None and value is not False:
        yield f"{flag}={format_value(value)}"


def _as_override(key: str, value: Any) -> Iterator[str]:
    yield f"{key}={override_value(value)}"
