"""Composition: Hydra merges the groups' files, and value overrides go on top."""

import functools
import pickle
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import OmegaConf

from launcher.config import overrides as value_overrides
from launcher.config.context import PlanContext
from launcher.config.fields import Key
from launcher.config.hiding import Hider, with_earlier_references
from launcher.config.inputs import is_path_key
from launcher.config.interpolation import Resolver, carry, interpolations_in, with_interpolations
from launcher.config.override_lines import without_secrets
from launcher.config.resolvers import JOB_NUMBER, PLACEHOLDER, RunValues, load_users_resolvers
from launcher.config.schema import (
    OWN,
    cluster_schema,
    has_mark,
    has_own_mark,
    keys_with,
    kind_of,
    kinds,
    open_groups,
)
from launcher.config.secrets import REFERENCE, references
from launcher.config.sources import explaining_hydra, make_loader, recording_files_read
from launcher.config.typed_text import freeze_text, marked_in_arguments, thaw_text
from launcher.config.values import Values, is_under, leaves, lookup, map_leaves
from launcher.errors import InputError, Problem, nearest, refuse


@dataclass(frozen=True)
class _Merged:
    """What the files give for one combination of options."""

    pickled_values: bytes  # unpickling is the quickest way to a deep copy
    composed: Any  # the DictConfig, for Hydra's own section

    @functools.cached_property
    def hydra(self) -> Any:
        """That section as `HydraConfig` keeps it. Copying it is slow, and seldom needed."""
        HydraConfig.instance().set_config(self.composed)
        return HydraConfig.instance().cfg


def group_of(choice: str) -> str:
    return choice.partition("=")[0].lstrip("+~")


class Composer:
    """Turns override lines into resolved plain values. Mistakes are added to `problems`.

    Hydra's part is slow, so it is done once for each combination of options. `files_read` has
    the user's YAML files that were read, for all that has been composed.
    """

    def __init__(
        self,
        config_dirs: Sequence[str | Path] = (),
        config_name: str = "config",
        working_dir: str = ".",
    ) -> None:
        refuse(
            f"--config-dir {folder}: there is no such folder"
            for folder in config_dirs
            if not Path(folder).is_dir()
        )
        self.config_dirs = [Path(folder).absolute() for folder in config_dirs]
        self.files_read: set[Path] = set()
        self._loader = make_loader(self.config_dirs)
        self._config_name, self._working_dir = config_name, working_dir
        self._merged: dict[tuple[str, ...], _Merged | InputError] = {}
        self._last_merged: _Merged | None = None
        self._resolver = Resolver(self.config_dirs)
        self._merged_secrets: dict[str, list[str]] = {}
        self._options = functools.cache(self._loader.repository.get_group_options)
        self._is_group = functools.cache(self._loader.repository.group_exists)

    def options(self, group: str) -> list[str]:
        return self._options(group)

    def is_group(self, group: str) -> bool:
        return self._is_group(group)

    def prepare(self, lines: Sequence[str]) -> None:
        """Called once with a command's lines, before any of its points is composed."""

    def expect(self, points: Iterable[Sequence[str]]) -> None:
        """Called with the lines of the points that are about to be composed, in order."""

    def compose(
        self,
        lines: Sequence[str],
        problems: list[str],
        context: PlanContext | None = None,
        run_values: RunValues | None = None,
    ) -> Values:
        """The resolved values. `run_values`, if given, answers `${hydra:job.num}` and its like."""
        context, lines = context or PlanContext(), [*map(without_secrets, lines)]
        values = self.merge(lines, problems, context)[1]
        run_values = run_values or RunValues.of(lines)
        context.interpolations = interpolations_in(values)
        resolved = self._resolve(values, problems, run_values)
        context.launch_values = run_values.used
        return _with_late_values_checked(resolved, problems)

    def merge(
        self, lines: Sequence[str], problems: list[str], context: PlanContext
    ) -> tuple[list[str], Values]:
        """The choices of options, and the values: files, and then overrides."""
        choices, overrides = self._sort(lines, problems)
        context.typed = value_overrides.given_keys(overrides)
        context.typed |= {x.replace("/", ".") for x in map(group_of, choices) if "/" in x}

        choices, values = self._overridden(choices, overrides, problems, context)
        _hide_secrets(values, Hider("merged", seen=self._merged_secrets))
        freeze_text(values)
        return choices, values

    def _overridden(
        self,
        choices: list[str],
        overrides: Sequence[Override],
        problems: list[str],
        context: PlanContext,
    ) -> tuple[list[str], Values]:
        """The options' files with the value overrides on top. An app may put more in between."""
        values = self.merge_files(choices, problems)
        thaw_text(values)
        value_overrides.apply(values, overrides, problems)
        return choices, values

    def groups(self) -> list[str]:
        """The built-in groups, for `--help` and for naming a mistyped option."""
        return [*kinds(), "experiment"]

    def declared_sweep(self, lines: Sequence[str]) -> tuple[list[str], bool]:
        """The lines of `hydra.sweeper.params`, and whether `hydra.mode` is MULTIRUN."""
        merged = self._merged_for(self._sort(lines, [])[0])
        if isinstance(merged, InputError):
            return [], False  # composing will say why
        hydra = merged.composed.hydra
        params = cast(Values, OmegaConf.to_container(hydra.sweeper)).get("params") or {}
        return [f"{key}={text}" for key, text in params.items()], hydra.mode == RunMode.MULTIRUN

    def amend(
        self,
        frozen: Values,
        lines: Sequence[str],
        problems: list[str],
        interpolations: Mapping[str, Any] = {},
        context: PlanContext | None = None,
    ) -> Values:
        """Override a frozen config. Only the groups that are chosen anew are read from files.

        `interpolations` are those that it was resolved from. The overrides reach through them.
        """
        context = context or PlanContext()
        choices, overrides = self._sort(lines, problems)
        values = with_interpolations(frozen, interpolations)
        if choices:
            fresh = self.merge_files(choices, problems)
            for choice in choices:
                group = group_of(choice).partition("/")[0]
                if group not in fresh:
                    problems.append(f"{choice}: applies only to a new launch; leave it out")
                    continue
                values[group] = fresh[group]
        elif "${hydra:" in repr([lines, interpolations]):
            self.merge_files([], problems)
        thaw_text(values)
        value_overrides.apply(values, overrides, problems, keeps_arguments=True)
        freeze_text(values)
        context.interpolations = interpolations_in(values)
        typed = value_overrides.given_keys(overrides)
        if standing := {
            key: text
            for key, text in context.interpolations.items()
            if interpolations.get(key) == text
            and key not in typed
            and key.partition(".")[0] not in map(group_of, choices)
        }:
            quietly = functools.partial(self._resolve, problems=[], run_values=RunValues())
            context.carried = carry(frozen, values, standing, quietly, self._working_dir, problems)
        resolved = self._resolve(values, problems, run_values := RunValues())
        problems += [
            f"${{hydra:{path}}}: belongs to the launch, and has no value in a resume; write it out"
            for path in sorted(run_values.used)
        ]
        return _with_late_values_checked(with_earlier_references(resolved, frozen), problems)

    def _resolve(self, values: Values, problems: list[str], run_values: RunValues) -> Values:
        text = repr(values)
        if "${" not in text and "???" not in text:
            return values
        if self._last_merged:  # serves ${hydra:runtime.cwd} and the like
            HydraConfig.instance().cfg = self._last_merged.hydra
        return self._resolver.resolve(values, problems, run_values)

    def _sort(self, lines: Sequence[str], problems: list[str]) -> tuple[list[str], list[Override]]:
        """Tell the choices of options, which are Hydra's to carry out, from value overrides."""
        choices, overrides = [], []
        for override in value_overrides.parse([*map(without_secrets, lines)], problems):
            line, group = str(override.input_line), override.key_or_group.replace(".", "/")
            if override.is_sweep_override():
                text = f"{line}: is a sweep; add -m, or write a list as [a,b] and text in quotes"
                problems.append(Problem(text, override.key_or_group))
            elif override.key_or_group == JOB_NUMBER:
                if not line.partition("=")[2].isdecimal():
                    problems.append(f"{line}: should be a whole number, 0 or more")
            elif isinstance(override.value(), dict) or not self.is_group(group):
                overrides.append(override)
            elif override.is_delete() or override.package or group not in self.groups():
                choices.append(line)
            else:
                choices += self._choice(line, group, problems)
        return choices, overrides

    def _choice(self, line: str, group: str, problems: list[str]) -> list[str]:
        """One option of a built-in group, or a list of them, which Hydra merges in order."""
        text, known = line.partition("=")[2].strip(), self.options(group)
        is_list = text.startswith("[")
        names = filter(str.strip, text[1:-1].split(",")) if is_list else [text]
        options = [name.strip().strip("'\"") for name in names]
        unknown = [option for option in options if option not in known]
        problems += [
            f"{line}: no such option{f' as {option}' if is_list else ''}; "
            f"did you mean {group}={nearest(option, known)}? There are: {', '.join(known)}"
            for option in unknown
        ]
        quoted = ",".join(map(value_overrides.as_text, options))
        # Each of these groups has a default, so Hydra itself would refuse a `+`.
        return [] if unknown else [f"{group}=[{quoted}]" if is_list else f"{group}={options[0]}"]

    def merge_files(self, choices: list[str], problems: list[str]) -> Values:
        merged = self._merged_for(choices)
        if isinstance(merged, InputError):
            raise InputError(*problems, *merged.problems)
        self._last_merged = merged
        return pickle.loads(merged.pickled_values)

    def _merged_for(self, choices: list[str]) -> _Merged | InputError:
        if (key := tuple(choices)) not in self._merged:
            try:
                self._merged[key] = self._merge_with_hydra(choices)
            except InputError as error:
                self._merged[key] = error
        return self._merged[key]

    def _merge_with_hydra(self, choices: list[str]) -> _Merged:
        try:
            composed = self._load(choices)
        except InputError:
            # A defaults list may call a resolver of the user's.
            if not list(load_users_resolvers(self.config_dirs, {})):
                raise
            composed = self._load(choices)
        chosen = composed.hydra.runtime.choices
        names = [str(name) for name in composed if name != "hydra"]
        values = cast(Values, OmegaConf.to_container(OmegaConf.masked_copy(composed, names)))
        values = marked_in_arguments(values)
        for group, known in kinds().items():
            # A user's own cosine.yaml need not repeat that its kind is cosine.
            section = values.get(group)
            is_plain = group != "task" and isinstance(section, dict) and OWN not in section
            if is_plain and str(chosen.get(group)) in known:
                values[group].setdefault("kind", chosen[group])
        return _Merged(pickle.dumps(values), composed)

    def _load(self, choices: list[str]) -> Any:
        with explaining_hydra(), warnings.catch_warnings(), recording_files_read(self.files_read):
            warnings.filterwarnings("ignore", message=".*missing `_self_`.*")
            return self._loader.load_configuration(self._config_name, choices, RunMode.RUN)


def _hide_secrets(values: Values, hider: Hider) -> None:
    """Hide again in what goes to the user's code, since a defaults list may have moved values."""
    arguments = (key for key in keys_with(Key.ARGUMENT) if has_own_mark(values, key, Key.ARGUMENT))
    own = (group for group in open_groups() if kind_of(values.get(group)) == OWN)
    for group in dict.fromkeys([*own, *(key.partition(".")[0] for key in arguments)]):
        values[group] = hider.in_value(values[group], group)


def _with_late_values_checked(values: Values, problems: list[str]) -> Values:
    """Check the references that only a worker fills in: secrets, and the run's folder."""
    if "${" in repr(values):
        problems += _misplaced_references(values)
        pass_secrets_to_jobs(values)
    return values


def _misplaced_references(values: Values) -> Iterator[str]:
    """Problems for the keys that hold a secret or a run's folder, and cannot."""
    for key, value in leaves(values, into_lists=True):
        if not (isinstance(value, str) and "${" in value):
            continue
        if has_own_mark(values, key, Key.ARGUMENT):
            continue
        if PLACEHOLDER.search(value):
            yield Problem(
                f"{key}: takes a run's folder from ${{hydra:...}}, which only task.args and "
                "task.command of a script can, since the rest is needed before the folder exists",
                key,
            )
        elif REFERENCE.search(value) and not _may_be_secret(values, key):
            yield Problem(
                f"{key}={value}: would write a secret down; only a script's arguments, those of "
                "your own classes and cluster.setup take one, and cluster.env passes a variable on",
                key,
            )


def _may_be_secret(values: Values, key: str) -> bool:
    overlaid = key.partition(".")[2] if is_under(key, *keys_with(Key.OVERLAY)) else key
    group, name, *_ = *overlaid.split("."), ""
    if kind_of(values.get(group)) != OWN or OWN not in kinds().get(group, {}):
        return has_mark(key, Key.SHELL)
    return name not in (OWN, *kinds()[group][OWN].model_fields) and not is_path_key(name)


def pass_secrets_to_jobs(values: Values) -> None:
    """Add the secrets' variables to a queue's `cluster.env`, and let its shell lines read them."""
    if not cluster_schema(values).is_queued:
        return
    cluster, listed = values["cluster"], lookup(values, "cluster.env") or []
    variables = [variable for _, variable in references(values)]
    if variables and isinstance(listed, str | list):
        own = [listed] if isinstance(listed, str) else listed
        cluster["env"] = [*own, *(name for name in dict.fromkeys(variables) if name not in own)]
        if "setup" in cluster:
            cluster["setup"] = map_leaves(lambda _, line: _for_a_shell(line), cluster["setup"])


def _for_a_shell(line: object) -> object:
    def expansion(found: re.Match[str]) -> str:
        before = re.sub(r"""'[^']*'|"[^"]*"|\\.""", "", found.string[: found.start()])
        quote = next((letter for letter in before if letter in "'\""), "")
        return f"${{{found[1]}}}" if quote == '"' else f'{quote}"${{{found[1]}}}"{quote}'

    return REFERENCE.sub(expansion, line) if isinstance(line, str) else line
