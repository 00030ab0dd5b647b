"""Composition: Hydra merges the groups' files, and value overrides go on top."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config import overrides as value_overrides
from launcher.config.schema import KINDS, OWN
from launcher.config.sources import make_loader
from launcher.config.values import Values, leaves
from launcher.errors import InputError, nearest, refuse

GROUPS = [*KINDS, "task/model", "experiment"]


class Composer:
    """Turns override lines into resolved plain values. Mistakes are added to `problems`."""

    def __init__(self, config_dirs: Sequence[str | Path] = (), config_name: str = "config") -> None:
        refuse(
            f"--config-dir {folder}: there is no such folder"
            for folder in config_dirs
            if not Path(folder).is_dir()
        )
        self._loader = make_loader([Path(folder).absolute() for folder in config_dirs])
        self._config_name = config_name

    def options(self, group: str) -> list[str]:
        return self._loader.repository.get_group_options(group)

    def compose(self, lines: Sequence[str], problems: list[str]) -> Values:
        choices, overrides = self._sort(lines, problems)
        values = self._merge_files(choices, problems)
        value_overrides.apply(values, overrides, problems)
        return _resolve(values, problems)

    def amend(self, frozen: Values, lines: Sequence[str], problems: list[str]) -> Values:
        """Override a frozen config. Only the groups that are chosen anew are read from files."""
        choices, overrides = self._sort(lines, problems)
        values = _escaped(frozen)
        if choices:
            fresh = self._merge_files(choices, problems)
            for choice in choices:
                group = choice.partition("=")[0].lstrip("+~").partition("/")[0]
                if group not in fresh:
                    problems.append(f"{choice}: applies only to a new launch; leave it out")
                    continue
                values[group] = fresh[group]
        value_overrides.apply(values, overrides, problems)
        return _resolve(values, problems)

    def _sort(self, lines: Sequence[str], problems: list[str]) -> tuple[list[str], list[Override]]:
        """Tell the choices of options, which are Hydra's to carry out, from value overrides."""
        choices, overrides = [], []
        for override in value_overrides.parse(lines, problems):
            line, group = str(override.input_line), override.key_or_group.replace(".", "/")
            if override.is_sweep_override():
                problems.append(
                    f"{line}: is a sweep; add -m, or write a list as [a,b] and text in quotes"
                )
            elif isinstance(override.value(), dict) or not self._is_group(group):
                overrides.append(override)
            elif override.is_delete() or override.package or group not in GROUPS:
                choices.append(line)
            elif (option := line.partition("=")[2].strip("'\"")) in (known := self.options(group)):
                # Each of these groups has a default, so Hydra itself would refuse a `+`.
                choices.append(f"{group}={option}")
            else:
                problems.append(
                    f"{line}: no such option; did you mean {group}={nearest(option, known)}? "
                    f"There are: {', '.join(known)}"
                )
        return choices, overrides

    def _is_group(self, name: str) -> bool:
        return self._loader.repository.group_exists(name)

    def _merge_files(self, choices: list[str], problems: list[str]) -> Values:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*missing `_self_`.*")
                composed = self._loader.load_configuration(self._config_name, choices, RunMode.RUN)
        except (HydraException, ValueError) as error:
            words = str(error or error.__cause__).partition("Config search path")[0]
            words = words.partition("Search path")[0]
            raise InputError(*problems, " ".join(words.split())) from None
        except InputError as error:
            raise InputError(*problems, *error.problems) from None
        HydraConfig.instance().set_config(composed)  # serves ${hydra:runtime.cwd} and the like
        chosen = composed.hydra.runtime.choices
        names = [str(name) for name in composed if name != "hydra"]
        values = cast(Values, OmegaConf.to_container(OmegaConf.masked_copy(composed, names)))
        for group, kinds in KINDS.items():
            # A user's own cosine.yaml need not repeat that its kind is cosine.
            section = values.get(group)
            is_plain = group != "task" and isinstance(section, dict) and OWN not in section
            if is_plain and chosen.get(group) in kinds:
                values[group].setdefault("kind", chosen[group])
        return values


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _escaped(value: Any) -> Any:
    """A copy of resolved values in which text that looks like an interpolation stays text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _resolve(values: Values, problems: list[str]) -> Values:
    """Resolve interpolations key by key, so that each broken one is named. Those are dropped."""
    if not any(
        text == "???" or "${" in text for _, item in leaves(values) for text in _texts(item)
    ):
        return values
    try:
        root = OmegaConf.create(values)
    except OmegaConfBaseException as error:
        raise InputError(*problems, f"{error.full_key}: {_first_line(error)}") from None
    return _resolve_section(root, copy.deepcopy(values), "", problems)


def _resolve_section(node: DictConfig, raw: Values, prefix: str, problems: list[str]) -> Values:
    resolved = {}
    for name, value in raw.items():
        key = f"{prefix}{name}"
        if value == "???":
            problems.append(f"{key}=???: has no value yet; give one, as {key}=VALUE")
        elif isinstance(value, dict):
            resolved[name] = _resolve_section(node[name], value, f"{key}.", problems)
        else:
            try:
                item = node[name]
                if OmegaConf.is_config(item):
                    item = OmegaConf.to_container(item, resolve=True, throw_on_missing=True)
                resolved[name] = item
            except OmegaConfBaseException as error:
                problems.append(f"{key}={value}: {_first_line(error)}; mend the interpolation")
    return resolved


def _first_line(error: Exception) -> str:
    return str(error).splitlines()[0].rstrip(".")
