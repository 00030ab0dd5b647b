"""Checking that each `_target_` of a config imports, and takes the arguments beside it."""

import functools
import inspect
import re
import traceback
from collections.abc import Collection, Iterator
from typing import Any

from hydra._internal.utils import _locate

from launcher.apps.hydra_app.inside.forking import is_users_file
from launcher.config.values import is_under
from launcher.errors import nearest
from launcher.wording import first_line

HYDRAS_OWN = re.compile(r"_[a-z]+(_[a-z]+)*_")  # such as _partial_ and _convert_


def target_doubts(
    value: Any, unchecked: Collection[str], key: str = ""
) -> Iterator[tuple[str, str]]:
    """Each key that has a problem, with the problem. Arguments that are missing may come later."""
    if isinstance(value, dict) and isinstance(target := value.get("_target_"), str):
        names = tuple(x for x in map(str, value) if not HYDRAS_OWN.fullmatch(x))
        positional = len(given) if isinstance(given := value.get("_args_"), list) else 0
        prefix = f"{key}." if key else ""
        is_open = target == "???" or "${" in target or is_under(f"{prefix}_target_", *unchecked)
        for doubt in () if is_open else _doubts(prefix, target, names, positional):
            if not is_under(doubt[0], *unchecked):
                yield doubt
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from target_doubts(item, unchecked, f"{key}.{name}" if key else str(name))


@functools.cache
def _doubts(
    prefix: str, target: str, names: tuple[str, ...], positional: int
) -> list[tuple[str, str]]:
    key = f"{prefix}_target_"
    try:
        function = _locate(target)
    except Exception as error:
        return [(key, f"{key}={target}: {_why_not_imported(error)}")]
    if not callable(function):
        return [(key, f"{key}={target}: cannot be called; name a class or a function")]
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # it is written in C
        return []
    parameters = signature.parameters.values()
    known = [x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    doubts = []
    for name in () if any(x.kind == x.VAR_KEYWORD for x in parameters) else names:
        if name not in known:
            advice = f"did you mean {prefix}{nearest(name, known)}?" if known else "remove it"
            doubts.append(
                (prefix + name, f"{prefix}{name}: {target} takes no such argument; {advice}")
            )
    try:
        signature.bind_partial(*range(positional), **dict.fromkeys(set(names) & set(known)))
    except TypeError as error:
        doubts.append(
            (f"{prefix}_args_", f"{prefix}_args_: do not fit {target}: {error}; mend them")
        )
    return doubts


def _why_not_imported(error: BaseException) -> str:
    """With the traceback, if the user's own code has raised the error."""
    cause = error.__cause__ or error
    frames = traceback.extract_tb(cause.__traceback__)
    first = next((n for n, frame in enumerate(frames) if is_users_file(frame.filename)), None)
    reason = f"{type(cause).__name__}: {first_line(cause)}"
    if first is None:
        return f"{reason}; check the name, and that the app's Python has the package"
    lines = "".join(traceback.format_list(frames[first:])).splitlines()
    return "\n    ".join(["cannot be imported; mend this:", *lines, reason])
