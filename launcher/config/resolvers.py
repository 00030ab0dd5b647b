"""The resolvers that `${name:...}` can call: the launcher's, and the user's own."""

import functools
import os
import runpy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import InterpolationResolutionError
from omegaconf.resolvers import oc

from launcher.config.hiding import Outputs
from launcher.config.run_values import RunValues, placeholder
from launcher.config.schema import OWN, built_in_targets
from launcher.config.secrets import REFERENCE, is_secret_name, reference_to
from launcher.config.targets import blaming, locate
from launcher.config.values import Values, leaves

FILE = "resolvers.py"
STOCK = ("hydra", "now", "python_version")
ADVICE = f"register it with OmegaConf.register_new_resolver in {FILE}, in your --config-dir"


def _environment(name: str, *default: Any) -> str | None:
    if is_secret_name(name) and (os.environ.get(name) or not (default or name in os.environ)):
        return reference_to(name)
    return oc.env(name, *default)


def _secret(name: str, *default: Any) -> Any:
    return default[0] if default and name not in os.environ else reference_to(name)


def _watched(name: str, resolver: Callable[..., Any], outputs: Outputs) -> Callable[..., Any]:
    def guarded(config: Any, parent: Any, node: Any, args: Any, texts: Any) -> Any:
        if REFERENCE.search(str(args)):
            raise InterpolationResolutionError(
                f"{name} would be given a secret, whose value only the worker sees; "
                "let it read the variable itself"
            )
        outputs.foreign.add(str(value := resolver(config, parent, node, args, texts)))
        return value

    return guarded


@contextmanager
def launchers_resolvers(run_values: RunValues, outputs: Outputs) -> Iterator[None]:
    """They last only for this block, since OmegaConf has one table for the whole process."""

    def environment(name: str, *default: Any) -> str | None:
        outputs.foreign.add(os.environ.get(name, ""))
        return _environment(name, *default)

    def declare_plain(value: Any) -> Any:
        outputs.plain.add(str(value))
        return value

    table = BaseContainer._resolvers
    before = dict(table)
    for name, resolver in before.items():
        if not (name.startswith("oc.") or name in STOCK):
            table[name] = _watched(name, resolver, outputs)
    own: dict[str, Callable[..., Any]] = {
        "oc.env": environment,
        "hydra": run_values.get,
        "secret": _secret,
        "plain": declare_plain,
        "launcher": placeholder,
    }
    for name, function in own.items():
        OmegaConf.register_new_resolver(name, function, replace=True)
    try:
        yield
    finally:
        table.clear()
        table.update(before)


@contextmanager
def references_to_secrets(is_printing: bool) -> Iterator[None]:
    """For stock Hydra. Unless it only prints, its plugins may need their own secrets."""
    before = BaseContainer._resolvers["oc.env"]
    OmegaConf.register_new_resolver("secret", _secret, replace=True)
    if is_printing:
        OmegaConf.register_new_resolver("oc.env", _environment, replace=True)
    try:
        yield
    finally:
        BaseContainer._resolvers["oc.env"] = before


def load_users_resolvers(config_dirs: Sequence[Path], values: Values) -> Iterator[None]:
    """Run one more of the places that may register resolvers, at each step.

    The modules that `_target_` names come last, since they may well import JAX.
    """
    for file in filter(Path.is_file, (folder / FILE for folder in config_dirs)):
        _run_once(file)
        yield
    for key, target in leaves(values, into_lists=True):
        is_users = isinstance(target, str) and not target.startswith(("launcher.", "${"))
        if key.endswith(f".{OWN}") and is_users and target not in built_in_targets():
            locate(key.removesuffix(f".{OWN}"), target)
            yield


@functools.cache
def _run_once(file: Path) -> None:
    with blaming(str(file)):
        runpy.run_path(str(file))
