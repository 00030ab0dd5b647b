"""Calling the code that a `_target_` names."""

import functools
import inspect
import os
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.config.schema import OWN
from launcher.config.secrets import masked, revealed
from launcher.config.values import format_value, leaves
from launcher.errors import InputError, RunError, nearest, refuse
from launcher.wording import first_line

# Hydra's own variable. Set to 1, it adds the traceback to a mistake in the user's code.
FULL_ERRORS = "HYDRA_FULL_ERROR"


def allow_imports_from(folders: Iterable[str]) -> None:
    # At the end of the path, so that a user's file never stands in for a library.
    sys.path.extend(folder for folder in folders if folder not in sys.path)


def users_code_files() -> list[str]:
    """The modules loaded so far that belong to neither a library nor the launcher."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    return [file for file in files if isinstance(file, str) and is_users_code(file)]


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    return paths["stdlib"], paths["scripts"], f"{Path(__file__).parents[1]}/"


def is_users_code(file: str) -> bool:
    libraries = _library_folders()
    return file.startswith("/") and not file.startswith(libraries) and "-packages/" not in file


def locate(key: str, target: str) -> Callable[..., Any]:
    with as_problem(f"{key}.{OWN}={target}"):
        try:
            return pkgutil.resolve_name(target)
        except (ModuleNotFoundError, AttributeError) as error:
            raise InputError(
                f"{key}.{OWN}={target}: {error}; install the module, or put it in the working "
                "directory or beside your --config-dir"
            ) from None


def import_targets(key: str, value: Any) -> None:
    """Import the module of each `_target_` in this value, however deep it lies."""
    for inner, target in leaves({key: value}, into_lists=True):
        if inner.endswith(f".{OWN}"):
            locate(inner.removesuffix(f".{OWN}"), target)


def instantiate(key: str, target: str, arguments: Mapping[str, Any]) -> Any:
    """Like Hydra's `instantiate`, but a wrong argument is named, and text is never resolved."""
    function = locate(key, target)
    built = {name: _build(f"{key}.{name}", value) for name, value in arguments.items()}
    if built.pop("_partial_", False):
        return functools.partial(function, **built)
    refuse(_argument_problems(key, target, function, built))
    with as_problem(f"{key}.{OWN}={target}"):
        return function(**built)


@contextmanager
def as_problem(subject: str, *passed_on: type[Exception]) -> Iterator[None]:
    """Report a mistake in a user's code as a problem, with the line that made it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (InputError, RunError, *passed_on)):
            raise
        message = masked(first_line(error))
        problem = f"{subject}: {type(error).__name__}: {message}{_place(error)}"
        if os.environ.get(FULL_ERRORS) == "1":
            problem += "\n" + masked("".join(traceback.format_exception(error)).rstrip())
        raise InputError(problem) from error


def _place(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users_code(frame.filename)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def _build(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_build(f"{key}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return revealed(value, key) if isinstance(value, str) else value
    if OWN in value:
        return instantiate(key, value[OWN], {k: v for k, v in value.items() if k != OWN})
    return {name: _build(f"{key}.{name}", item) for name, item in value.items()}


def _argument_problems(
    key: str, target: str, function: Callable[..., Any], arguments: Mapping[str, Any]
) -> Iterator[str]:
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [parameter.name for parameter in named]
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        for name in arguments:
            if name not in names:
                advice = f"did you mean {key}.{nearest(name, names)}?" if names else "remove it"
                value = masked(format_value(arguments[name]))
                yield f"{key}.{name}={value}: {target} takes no such argument; {advice}"
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in arguments:
            yield f"{key}.{parameter.name}: {target} needs this argument; give it a value"
