"""The command line of `task=script`."""

import re
from collections.abc import Iterator
from typing import Any

from launcher.config.task import ScriptSettings
from launcher.config.values import leaves, spell


def script_command(settings: ScriptSettings) -> list[str]:
    as_words = _as_flags if settings.arg_style == "flags" else _as_override
    arguments = (word for key, value in leaves(settings.args) for word in as_words(key, value))
    words = [*settings.command, *arguments]
    if settings.arg_style == "hydra" and not any("hydra.run.dir=" in word for word in words):
        # Hydra names its folder by the second, which points that run side by side would share.
        words.append("hydra.run.dir=${oc.env:LAUNCHER_RUN_DIR}/hydra")
    return words


def _as_flags(key: str, value: Any) -> Iterator[str]:
    """As argparse reads them. The equals sign keeps a value such as -x from becoming a flag."""
    flag = key if key.startswith("-") else f"--{key}"
    if value is True:
        yield flag
    elif isinstance(value, list):
        yield from (flag, *map(spell, value))
    elif value is not None and value is not False:
        yield f"{flag}={spell(value)}"


def _as_override(key: str, value: Any) -> Iterator[str]:
    yield f"{key}={_for_hydra(value)}"


def _for_hydra(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_for_hydra, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_for_hydra(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return spell(value)
    # In Hydra's grammar a backslash is special only before a quote, and in OmegaConf's before ${.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    text = re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + found[2].replace("'", "\\'"), text)
    return f"'{text}'"
