"""The resolvers that `${name:...}` can call: the launcher's, and the user's own.

Stock Hydra knows some `${hydra:...}` values only once a job runs. A run's folder is named by its
config, so the config holds a placeholder for it, which is filled in when the program starts.
"""

import functools
import os
import re
import runpy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import InterpolationResolutionError
from omegaconf.resolvers import oc

from launcher.config.best import stand_in
from launcher.config.hiding import ResolverOutputs
from launcher.config.omegaconf_names import replace_resolver
from launcher.config.override_lines import key_of
from launcher.config.schema import OWN, built_in_targets
from launcher.config.secrets import REFERENCE, is_secret_name, reference_to
from launcher.config.targets import as_problem, locate
from launcher.config.values import Values, leaves

JOB_NUMBER = "hydra.job.num"
PLACEHOLDER = re.compile(r"\$\{launcher:(run_dir|run_name|experiment_dir)\}")
FOLDERS = {
    "runtime.output_dir": "run_dir",
    "run.dir": "run_dir",
    "sweep.dir": "experiment_dir",
    "sweep.subdir": "run_name",
}


@dataclass
class RunValues:
    """Answers `${hydra:...}` for one point. `lines` are its overrides."""

    lines: Sequence[str] = ()
    number: int = 0
    used: set[str] = field(default_factory=set)  # those paths in use that depend on the two above

    @classmethod
    def of(cls, lines: Sequence[str]) -> Self:
        numbers = [line.partition("=")[2] for line in lines if key_of(line) == JOB_NUMBER]
        return cls(lines, int(numbers[-1]) if numbers and numbers[-1].isdecimal() else 0)

    def get(self, path: str) -> Any:
        if path in FOLDERS:
            return placeholder(FOLDERS[path])
        lines = [line for line in self.lines if not line.startswith("hydra.")]
        job: Any = HydraConfig.get().job.config.override_dirname
        named = [x.replace("=", job.kv_sep, 1) for x in lines if key_of(x) not in job.exclude_keys]
        of_the_point = {
            "job.num": self.number,
            "job.id": str(self.number),
            "job.override_dirname": job.item_sep.join(sorted(named)),
            "overrides.task": lines,
        }
        if path in of_the_point:
            self.used.add(path)
            return of_the_point[path]
        settings: Any = HydraConfig.get()
        value = OmegaConf.select(settings, path)
        holds_others = any(each.startswith(f"{path}.") for each in [*FOLDERS, *of_the_point])
        is_empty_group = path.removeprefix("runtime.choices.") in settings.runtime.choices
        if holds_others or (value is None and not is_empty_group):
            known = ", ".join([*FOLDERS, *of_the_point, "job.name", "runtime.cwd"])
            raise InterpolationResolutionError(
                f"${{hydra:{path}}} has no value here; these have: {known}, runtime.choices.GROUP"
            )
        return value


def placeholder(name: str) -> str:
    return f"${{launcher:{name}}}"


def with_folder(text: str, run_dir: Path) -> str:
    values = {"run_dir": run_dir, "run_name": run_dir.name, "experiment_dir": run_dir.parent.parent}
    return PLACEHOLDER.sub(lambda found: str(values[found[1]]), text)


FILE = "resolvers.py"
STOCK = ("hydra", "now", "python_version", "hydra_override_dirname")
ADVICE = f"register it with OmegaConf.register_new_resolver in {FILE}, in your --config-dir"


def _environment(name: str, *default: Any) -> str | None:
    if is_secret_name(name) and (os.environ.get(name) or not (default or name in os.environ)):
        return reference_to(name)
    return oc.env(name, *default)


def _secret(name: str, *default: Any) -> Any:
    return default[0] if default and name not in os.environ else reference_to(name)


def _watched(
    name: str, resolver: Callable[..., Any], outputs: ResolverOutputs
) -> Callable[..., Any]:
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
def launchers_resolvers(run_values: RunValues, outputs: ResolverOutputs) -> Iterator[None]:
    """Install the launcher's resolvers for this block. OmegaConf has one table per process."""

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
    if "best" not in before:  # the user may have a resolver of this name
        own["best"] = stand_in
    for name, function in own.items():
        replace_resolver(name, function)
    try:
        yield
    finally:
        table.clear()
        table.update(before)


@contextmanager
def references_to_secrets(is_printing: bool) -> Iterator[None]:
    """Let stock Hydra resolve `${secret:...}`. Its plugins get their secrets, unless it prints."""
    before = BaseContainer._resolvers["oc.env"]
    replace_resolver("secret", _secret)
    replace_resolver("best", stand_in)
    if is_printing:
        replace_resolver("oc.env", _environment)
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
    with as_problem(str(file)):
        runpy.run_path(str(file))
