"""Finding the runs that the first release stored under another hash.

It hashed a secret's value, took infinity for null, and wrote a number in `task.command` anew.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.config.fields import Key
from launcher.config.schema import Config, has_mark, open_groups
from launcher.config.secrets import REFERENCE
from launcher.config.sweep import key_of
from launcher.config.typed_text import means_the_number
from launcher.config.validate import validate
from launcher.config.values import Values, map_leaves
from launcher.experiment.naming import config_hash
from launcher.experiment.run import RunFolder


def older_run(
    config: Config, swept: Sequence[str], runs: Mapping[str, RunFolder]
) -> RunFolder | None:
    """The run that has this config under its old hash, among `runs` by their hashes."""
    for values in _older_forms(config) if runs else ():
        if run := runs.get(_hash(values, config, swept)):
            stored = run.config().to_values()
            if _arguments(stored) == _arguments(values):  # null has the hash that infinity had
                return run
    return None


def older_hash(config: Config, swept: Sequence[str]) -> str:
    forms = _older_forms(config)
    return _hash(forms[0] if forms else config.to_values(), config, swept)


def _older_forms(config: Config) -> list[Values]:
    """The values that the first release may have hashed. Empty if they are today's.

    It kept a command's numbers as text only if the command was one line.
    """
    values = config.to_values()
    revealed = map_leaves(_revealed, values)
    forms = [revealed, map_leaves(_renumbered, revealed)]
    return [form for form in forms if map_leaves(_finite, form) != values]


def _revealed(_: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return REFERENCE.sub(lambda found: os.environ.get(found[1], found[0]), value)


def _renumbered(key: str, value: Any) -> Any:
    if (
        has_mark(key, Key.COMMAND)
        and has_mark(key, Key.ARGUMENT)
        and re.fullmatch(r"[-+]?\.?\d[\d_]*\.?\d*(e[-+]?\d+)?", value)
    ):
        try:
            number = int(value) if value.lstrip("+-").replace("_", "").isdecimal() else float(value)
        except ValueError:
            return value
        return str(number) if means_the_number(value, number) else value
    return value


def _finite(_: str, value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _hash(values: Values, config: Config, swept: Sequence[str]) -> str:
    return config_hash(validate(map_leaves(_finite, values), []) or config, map(key_of, swept))


def _arguments(values: Values) -> str:
    """What the user's code is given: a program's named arguments, or else the whole section."""
    task = {k: v for k, v in values["task"].items() if not has_mark(f"task.{k}", Key.DERIVED)}
    named = [
        v for k, v in task.items() if isinstance(v, dict) and has_mark(f"task.{k}", Key.ARGUMENT)
    ]
    return repr([named or task, *(values[group] for group in open_groups() if group != "task")])
