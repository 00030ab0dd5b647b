"""Composing an app's points with its own Hydra, far faster than one by one.

Hydra reads and merges the files once for each combination of options. Its own function then
applies the other overrides to a copy. Points that differ only in single values share that copy.
"""

import copy
import functools
import re
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra._internal import config_loader_impl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, ValueNode
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from launcher.config.values import Values, is_under, leaves
from launcher.errors import InputError, nearest

MAX_KEPT_CONFIGS = 256

_apply_overrides = config_loader_impl.ConfigLoaderImpl._apply_overrides_to_config


class PointComposer:
    """`before` and `after` are overrides that every point has, around its own."""

    def __init__(
        self,
        hydra: Any,
        config_name: str | None,
        before: Sequence[str] = (),
        after: Sequence[str] = (),
    ) -> None:
        self.hydra, self.config_name, self._loader = hydra, config_name, hydra.config_loader
        self._before, self._after = before, after
        self._parser = OverridesParser.create()
        self._parse = functools.cache(self._parse_line)
        self._repository = functools.cache(self._open_repository)
        self._is_group = functools.cache(lambda key, path: self._repository(path).group_exists(key))
        self._merged = functools.cache(self._merge_files)
        self._by_shape: OrderedDict[object, DictConfig] = OrderedDict()

    def compose(self, lines: Sequence[str]) -> DictConfig:
        """The point's config, without its overrides on record. The next call may change it."""
        of_files, of_values = self._sort(lines)
        if isinstance(merged := self._merged(of_files, RunMode.RUN), InputError):
            raise InputError(*merged.problems)
        single = [each for each in of_values if _stands_alone(each, of_values)]
        keys = {id(each): each.get_key_element() for each in single}
        shape = of_files, tuple(keys.get(id(each), each.input_line) for each in of_values)
        if (config := self._by_shape.pop(shape, None)) is None or not _update(config, single):
            config = copy.deepcopy(merged)
            _apply_or_explain(config, of_values)
        self._by_shape[shape] = config
        if len(self._by_shape) > MAX_KEPT_CONFIGS:
            self._by_shape.popitem(last=False)
        return config

    def file_lines(self, lines: Sequence[str]) -> tuple[str, ...]:
        """Those of the overrides that decide which files are merged."""
        return self._sort(lines)[0]

    def record_overrides(self, config: DictConfig, lines: Sequence[str]) -> None:
        """Fill in what Hydra says about a job's overrides, as if it had composed them all."""
        own = [each for each in self._overrides(lines) if not each.is_hydra_override()]
        config.hydra.overrides.task = [each.input_line for each in own]
        if dirname := getattr(config_loader_impl, "get_overrides_dirname", None):  # up to 1.3
            style = config.hydra.job.config.override_dirname
            config.hydra.job.override_dirname = dirname(overrides=own, **style)

    def sweeper(self, lines: Sequence[str]) -> tuple[Values, bool]:
        """The sweeper's settings, and whether the files ask for a sweep."""
        for mode in (RunMode.RUN, RunMode.MULTIRUN):  # a group may be left open for the sweep
            if not isinstance(merged := self._merged(self.file_lines(lines), mode), InputError):
                with suppress(InputError):  # the overrides may change what it interpolates
                    merged = self.compose(lines) if "${" in repr(merged.hydra.sweeper) else merged
                return sweeper_of(merged), merged.hydra.mode == RunMode.MULTIRUN
        return {}, False

    def options(self, group: str, lines: Sequence[str]) -> list[str] | None:
        repository = self._repository(_search_path(self._overrides(lines)))
        return repository.get_group_options(group) if repository.group_exists(group) else None

    def _overrides(self, lines: Sequence[str]) -> list[Override]:
        # The plugin's points hold the app's own additions already.
        before, after = ([x for x in own if x not in lines] for own in (self._before, self._after))
        return [*map(self._parse, [*before, *lines, *after])]

    def _sort(self, lines: Sequence[str]) -> tuple[tuple[str, ...], list[Override]]:
        """The lines that decide which files are merged, and the overrides of the app's values."""
        overrides, of_files, of_values = self._overrides(lines), [], []
        path = _search_path(overrides)
        for each in overrides:
            if each.is_sweep_override():
                raise InputError(
                    f"{each.input_line}: is a sweep; add -m, or write a list as [a,b] and text in "
                    "quotes"
                )
            if each.is_hydra_override() or (
                self._is_group(each.key_or_group, path) and not isinstance(each.value(), dict)
            ):
                of_files.append(str(each.input_line))
            else:
                of_values.append(each)
        return tuple(of_files), of_values

    @functools.cached_property
    def _expand_alias(self) -> Any:
        aliases = getattr(self._loader, "get_override_aliases", None)  # from Hydra 1.4
        return aliases(self.config_name).expand if aliases else str

    def _parse_line(self, line: str) -> Override:
        try:
            return self._parser.parse_overrides([self._expand_alias(line)])[0]
        except HydraException as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"{line}: Hydra cannot read this override ({reason}); write key=value, and put "
                "text in quotes that the shell leaves alone"
            ) from None

    def _open_repository(self, search_path: tuple[str, ...]) -> Any:
        try:
            return self._loader._parse_overrides_and_create_caching_repo(
                self.config_name, list(search_path)
            )[1]
        except Exception as error:
            raise InputError(_explained(error)) from None

    def _merge_files(self, lines: tuple[str, ...], mode: RunMode) -> DictConfig | InputError:
        try:
            return self._loader.load_configuration(self.config_name, list(lines), mode)
        except Exception as error:  # a file may call the user's resolvers, or be no YAML
            return InputError(_explained(error))


def sweeper_of(config: DictConfig) -> Values:
    settings = config.hydra.sweeper
    values = OmegaConf.to_container(settings, enum_to_str=True) if settings else {}
    assert isinstance(values, dict)
    if isinstance(values.get("params"), str):  # the whole mapping is an interpolation
        with suppress(OmegaConfBaseException):
            values["params"] = OmegaConf.to_container(settings.params)
    own = [(values, settings, key) for key in ("n_trials", "direction") if key in values]
    params = [(values["params"], settings.params, key) for key in values.get("params") or ()]
    for plain, node, key in [*own, *params]:
        # Hydra resolves these first, so `lr: ${rates}` is a sweep. A time would name new runs.
        if isinstance(plain[key], str) and "${now:" not in plain[key]:
            with suppress(OmegaConfBaseException):
                plain[key] = getattr(value := node[key], "name", value)
    return {str(key): value for key, value in values.items()}


def _search_path(overrides: Sequence[Override]) -> tuple[str, ...]:
    return tuple(str(x.input_line) for x in overrides if x.key_or_group == "hydra.searchpath")


def _stands_alone(override: Override, among: Sequence[Override]) -> bool:
    """Whether an override replaces one value, whatever the others do before or after it."""
    key, value = override.key_or_group, override.value()
    is_replaced_whole = override.type.name in ("CHANGE", "ADD", "FORCE_ADD") and not (
        isinstance(value, dict) or override.package
    )
    return is_replaced_whole and not any(
        is_under(key, other.key_or_group)
        or is_under(other.key_or_group, key)
        or (other.is_delete() and re.search(r"\.\d+$|\[", other.key_or_group))  # a list shifts
        for other in among
        if other is not override
    )


def _update(config: DictConfig, overrides: Sequence[Override]) -> bool:
    """Replace the values that another point has set. False if Hydra might do otherwise."""
    for override in overrides:
        node: Any = config
        for name in override.key_or_group.split("."):
            content = vars(node).get("_content")
            node = content.get(name) if isinstance(content, dict) else None
            if node is None:
                return False
        value = override.value()
        if not isinstance(node, ListConfig if isinstance(value, list) else ValueNode):
            return False
        # By `repr`, since [1] equals [1.0] and [true], and 0.0 equals -0.0.
        if repr(node._value()) == repr(value) and type(node._value()) is type(value):
            continue
        try:
            OmegaConf.update(config, override.key_or_group, value, merge=True)
        except OmegaConfBaseException:
            return False
    return True


def _apply_or_explain(config: DictConfig, overrides: Sequence[Override]) -> None:
    """One at a time, so that all the mistakes are named."""
    problems = []
    for override in overrides:
        try:
            _apply_overrides([override], config)
        except Exception as error:
            key = override.key_or_group
            if isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
                problems.append(_unknown_key(key, config))
            else:
                cause = error.__cause__ or error
                problems.append(f"{override.input_line}: {_explained(cause)}")
    if problems:
        raise InputError(*problems)


def _unknown_key(key: str, config: DictConfig) -> str:
    values: Any = OmegaConf.to_container(config)
    groups = (group for group in values.pop("hydra")["runtime"]["choices"])
    known = [*(name for name, _ in leaves(values)), *(x for x in groups if "hydra/" not in x)]
    word = key.rpartition(".")[2]
    alike = [name for name in known if name.rpartition(".")[2] == word] or known
    advice = f"did you mean {nearest(key, alike)}? " if known else ""
    return f"{key}: the app has no such key; {advice}To add it, write +{key}=..."


def _explained(error: BaseException) -> str:
    """Hydra's complaint as one line, without the folders that it has searched."""
    if (options := getattr(error, "options", None)) and (name := error.missing_cfg_file):  # type: ignore[attr-defined]
        group, _, option = name.rpartition("/")
        return (
            f"{group}={option}: no such option; did you mean {group}={nearest(option, options)}? "
            f"There are: {', '.join(options)}"
        )
    words = re.split(r"Config search path|Search path|\n +full_key", str(error))[0]
    if isinstance(cause := error.__cause__, OmegaConfBaseException) or not words:
        words = f"{words}: {_explained(cause) if cause else type(error).__name__}"
    return " ".join(words.removeprefix(": ").split())
