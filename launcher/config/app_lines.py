"""The overrides that follow `--`, which are for the user's own Hydra app.

The app's config is frozen under `task.app_config`, and inside the launcher its overrides have
that prefix too. So they never clash with the launcher's keys, and are swept, stored and compared
like any others. Users see them as they typed them.
"""

import re
from collections.abc import Iterable

APP_CONFIG = "task.app_config"
_SIGNS = re.compile(r"\s*[+~]*")
_PREFIX = re.compile(rf"^(\s*[+~]*){re.escape(APP_CONFIG)}\.")


def as_app_line(typed: str) -> str:
    return _SIGNS.sub(lambda signs: f"{signs[0]}{APP_CONFIG}.", typed, count=1)


def is_app_line(line: str) -> bool:
    return APP_CONFIG in line and bool(_PREFIX.match(line))


def as_typed(line: str) -> str:
    """An override or a key as the user knows it."""
    return _PREFIX.sub(r"\1", line)


def split_lines(lines: Iterable[str]) -> tuple[list[str], list[str]]:
    """The launcher's own overrides, and the app's as they were typed."""
    own, apps = [], []
    for line in lines:
        if is_app_line(line):
            apps.append(as_typed(line))
        else:
            own.append(line)
    return own, apps
