"""Reading the command that follows `--`: what starts the app, and what overrides its config."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.config.app_lines import as_app_line, as_typed
from launcher.config.hiding import Hider
from launcher.config.override_lines import without_secrets
from launcher.errors import InputError

PYTHON = re.compile(r"(.*/)?python[\d.]*")
CONFIG_FLAGS = ("-cn", "-cp", "-cd", "--config-name", "--config-path", "--config-dir")
SWEEP_FLAGS = ("-m", "--multirun")
# With these, Hydra prints something and runs nothing.
SHOWING_FLAGS = (
    *("-h", "--help", "--hydra-help", "--version", "-c", "--cfg", "--resolve", "-p", "--package"),
    *("-i", "--info", "-sc", "--shell-completion", "--experimental-rerun"),
)


@dataclass(frozen=True)
class AppCommand:
    """A command with its secrets replaced by references."""

    words: tuple[str, ...] = ()  # all but the overrides and -m
    lines: tuple[str, ...] = ()  # the overrides, as `as_app_line` gives them
    is_multirun: bool = False

    @property
    def as_typed(self) -> list[str]:
        return [*self.words, *["-m"] * self.is_multirun, *map(as_typed, self.lines)]


def split_at_dashes(words: Sequence[str]) -> tuple[list[str], list[str] | None]:
    """The launcher's own words, and those after `--` if it is there."""
    if "--" not in words:
        return list(words), None
    place = list(words).index("--")
    return list(words[:place]), list(words[place + 1 :])


def read_command(words: Sequence[str], has_program: bool = True) -> AppCommand:
    if has_program and not words:
        raise InputError("--: no command follows; write it as you would run it: python train.py")
    start = program_index(words) + 1 if has_program else 0
    kept, lines, is_multirun = list(words[:start]), [], False
    for before, word in zip(["", *words[start:]], words[start:], strict=False):
        if word.partition("=")[0] in SHOWING_FLAGS:
            raise InputError(
                f"{word}: makes Hydra print, and not run; run the app without the launcher for "
                "that, or use launcher plan"
            )
        if word in SWEEP_FLAGS:
            is_multirun = True
        elif is_override(word) and before not in CONFIG_FLAGS:
            lines.append(without_secrets(as_app_line(word)))
        elif word not in ("-r", "--run"):
            kept.append(word)
    return AppCommand(tuple(Hider().in_value(kept, "task.command")), tuple(lines), is_multirun)


def is_override(word: str) -> bool:
    return not word.startswith("-") and ("=" in word or word.startswith("~"))


def program_index(words: Sequence[str]) -> int:
    """Where the script or the module stands, behind any interpreter or wrapper."""
    for index, word in enumerate(words):
        before = words[:index]
        is_module = before[-1:] and before[-1] in ("-m", "--module") and _has_python(before)
        if is_module and word.startswith("torch.distributed."):
            continue
        is_file = re.fullmatch(r"[^=]*\.(py|sh|bash)", word)
        is_argument = before[-1:] and PYTHON.fullmatch(before[-1]) and not word.startswith("-")
        if is_module or is_file or is_argument:
            return index
    # An installed command, perhaps behind a wrapper such as `uv run` or `env NAME=value`.
    plain = (n for n, word in enumerate(words) if not (word.startswith("-") or is_override(word)))
    is_wrapped = re.fullmatch(r"(.*/)?(env|uv|poetry|pdm|pixi|hatch|conda|nice)", words[0])
    return next((n for n in plain if n and words[n] != "run"), 0) if is_wrapped else 0


def _has_python(words: Sequence[str]) -> bool:
    return any(PYTHON.fullmatch(word) or word.endswith(("torchrun", "launch")) for word in words)
