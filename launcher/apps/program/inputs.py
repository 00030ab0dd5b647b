"""Which of the words in a program's command name its code, its data and its outputs."""

import glob
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.config.values import Values, leaves
from launcher.experiment.project_files import is_source
from launcher.experiment.run_inputs import is_own_program, may_be_a_path, names_an_output
from launcher.experiment.spec import RunInputs


def command_inputs(
    command: Sequence[str], working_dir: str, args: Values | None = None
) -> RunInputs:
    inputs = RunInputs(command=command)
    for key, word in _keys_and_words(command, args or {}):
        _add_word(inputs, key, word, working_dir)
    return inputs


def _add_word(inputs: RunInputs, key: str, word: str, working_dir: str) -> None:
    inputs.words.append(word)
    if not may_be_a_path(word):
        return
    path = Path(os.path.normpath(Path(working_dir, os.path.expanduser(word))))  # noqa: PTH111
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if key == "":  # the program itself, which is an input only if it is the user's own code
        inputs.code += [path] if "/" in word and is_own_program(path) else []
    elif names_an_output(key, is_folder) or (is_folder and _is_shared_folder(path, key)):
        inputs.outputs.append(str(path))
    elif is_source(path) and os.path.isfile(path):  # noqa: PTH113
        inputs.code.append(path)
    elif is_folder or not glob.has_magic(word) or "/" in word or "." in word:
        inputs.data.append(str(path))


def _keys_and_words(command: Sequence[str], args: Values) -> Iterator[tuple[str, str]]:
    """Each value that a program gets, with its flag or key. The program's is empty."""
    yield "", command[0]
    flag = "-"
    for word in command[1:]:
        key, equals, value = word.partition("=")
        if equals or not word.startswith("-"):
            yield (key, value) if equals else (flag, word)
        flag = word if word.startswith("-") and not equals else "-"
    for key, value in leaves(args, into_lists=True):
        if isinstance(value, str):
            yield key, value


def _is_shared_folder(folder: Path, key: str) -> bool:
    """Whether a folder is one like /tmp, / or a home folder, and its key does not say data."""
    is_shared = bool(folder.stat().st_mode & stat.S_ISVTX) or folder == folder.parent
    return is_shared or (Path.home().is_relative_to(folder) and "data" not in key.lower())
