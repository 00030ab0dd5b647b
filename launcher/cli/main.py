"""The entry point, and the exit statuses."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from launcher.clusters.mpiexec import leading
from launcher.config.secrets import without_password
from launcher.errors import InputError, RunError, disk_fault, require_trainer
from launcher.wording import counted

# Each is a module of this package with a `main(arguments) -> int`, imported only when used.
COMMANDS = {
    "plan": "check and show what would run",
    "resume": "continue an experiment or one of its runs",
    "list": "list the experiments under a folder",
    "status": "show how far each run has got",
    "logs": "print or follow the runs' logs",
    "cancel": "ask runs to save and stop",
    "results": "rank the runs, as a table, JSON or CSV",
    "report": "write one HTML page with curves and a table",
    "diff": "show how two runs differ in config, code, inputs and packages",
    "tensors": "list, print or plot the tensors that a run has saved",
    "export": "write a run's model as ONNX, as safetensors or for Transformers",
    "convert": "print a Graphcore preset as an experiment's YAML",
    "tune": "measure layouts and kernels, and keep the fastest",
    "clean": "drop all checkpoints but the best",
    "cache": "show the size of the cache, and prune it",
}
TRAINER_COMMANDS = ("tensors", "export", "convert", "tune")


def run(arguments: Sequence[str]) -> int:
    has_command = bool(arguments) and arguments[0] in COMMANDS
    name = arguments[0] if has_command else "launch"
    try:
        words = prepared_words(name, arguments[has_command:])
        if name in TRAINER_COMMANDS:
            require_trainer(name)
        command = import_module(
            "launcher.tuning.commands" if name == "tune" else f"launcher.cli.{name}"
        )
        with leading() as is_leader:
            return command.main(words) if is_leader else 0
    except InputError as error:
        print_problems(error)
        return 2
    except RunError as error:
        print(f"launcher: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        if (fault := disk_fault(error)) is None:
            raise
        print(f"launcher: {fault}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def print_problems(error: InputError) -> None:
    print(f"launcher: {counted(len(error.problems), 'problem')}", file=sys.stderr)
    for problem in error.problems:
        print(f"  {problem}", file=sys.stderr)


def prepared_words(command: str, words: Sequence[str]) -> list[str]:
    if command in ("results", "report"):  # they store nothing, and a condition is no override
        return list(words)
    return _with_search_path_as_flags(_without_secrets(command, words))


def _without_secrets(name: str, words: Sequence[str]) -> list[str]:
    """Before anything can print a password or a token, or write it down."""
    if "--" in words and name in ("launch", "plan", "resume"):
        from launcher.config.app_command import read_command, split_at_dashes

        own, following = split_at_dashes(words)
        command = read_command(following or (), has_program=name != "resume")
        return [*_without_secrets(name, own), "--", *command.as_typed]
    words = [without_password(x) if name == "tune" or "tuning" in x else x for x in words]
    if any("=" in word and not word.startswith("-") for word in words):
        from launcher.config.override_lines import without_secrets

        return [*map(without_secrets, words)]
    return words


def _with_search_path_as_flags(words: Sequence[str]) -> list[str]:
    """`hydra.searchpath=[...]` says what `--config-dir` does, and needs no stock Hydra."""
    end = words.index("--") if "--" in words else len(words)
    paths = [word for word in words[:end] if word.lstrip("+").startswith("hydra.searchpath=")]
    if not paths:
        return list(words)
    from launcher.config.sources import typed_search_path

    flags = [f"--config-dir={folder}" for folder in typed_search_path(paths[-1])]
    return [*(word for word in words[:end] if word not in paths), *flags, *words[end:]]


def main() -> None:
    # Imports and plans make many objects and little garbage. At its usual pace, the collector
    # would walk them over and over, for a tenth of a plan's time.
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `launcher plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)
