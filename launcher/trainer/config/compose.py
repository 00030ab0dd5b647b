"""What the trainer adds to composing: presets, and the options that a validation chooses."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import OmegaConf

from launcher.config import overrides as value_overrides
from launcher.config.compose import Composer, group_of
from launcher.config.context import PlanContext
from launcher.config.schema import OWN, kind_of, kinds
from launcher.config.typed_text import thaw_text
from launcher.config.values import Values, leaves, lookup, store
from launcher.errors import InputError
from launcher.trainer.config import validation
from launcher.trainer.config.layout import BUCKETS_KEY
from launcher.trainer.presets import read_preset
from launcher.trainer.presets.applying import apply_preset
from launcher.trainer.presets.preset import Preset


class TrainerComposer(Composer):
    """Composes the files' values, then any preset's, then the overrides."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._presets: dict[Path, Preset] = {}
        self._keys_of_own_files = functools.cache(self._list_keys_of_own_files)
        self._preset_in_files = functools.cache(self._find_preset_in_files)

    def groups(self) -> list[str]:
        return [*kinds(), "task/model", "debug", "experiment"]

    def _overridden(
        self,
        choices: list[str],
        overrides: Sequence[Override],
        problems: list[str],
        context: PlanContext,
    ) -> tuple[list[str], Values]:
        def override(values: Values, problems: list[str]) -> None:
            thaw_text(values)
            self._choose_for_validation(values, overrides, problems)
            rest = [each for each in overrides if not _is_choice_for_validation(each)]
            value_overrides.apply(values, rest, problems)

        if (preset := self._preset(choices, overrides, problems)) is None:
            values = self.merge_files(choices, problems)
        else:
            groups = [group_of(choice) for choice in choices]
            changed = [
                group
                for group, choice in zip(groups, choices, strict=True)
                if choice != f"{group}={preset.choices.get(group)}"
            ]
            own = (f"{g}={option}" for g, option in preset.choices.items() if g not in groups)
            choices = [*own, *choices]
            files = self.merge_files(choices, problems)
            if "hardware" not in groups:
                files["hardware"]["devices_per_host"] = None  # the planner picks the pod
            values = apply_preset(preset, files, changed, lambda x: override(x, []), context)
        override(values, problems)
        if lookup(values, "task.init_from"):  # listing the keys is slow
            context.written = self._keys_of_own_files(tuple(choices))
        elif self.config_dirs and _may_get_buckets(values):
            context.written = self._keys_of_own_files(tuple(choices)) & {BUCKETS_KEY}
        return choices, values

    def _list_keys_of_own_files(self, choices: tuple[str, ...]) -> set[str]:
        """The keys that a recipe or a user's file sets, even if only to their defaults."""
        keys: set[str] = set()
        listed = self._loader.compute_defaults_list(self._config_name, [*choices], RunMode.RUN)
        for entry in listed.defaults:
            loaded = self._loader.repository.load_config(path := str(entry.config_path))
            if loaded and (loaded.provider == "command-line" or path.startswith("experiment/")):
                content = cast(Values, OmegaConf.to_container(loaded.config))
                keys |= {
                    key for key, _ in leaves(content, f"{entry.package}." if entry.package else "")
                }
        return keys

    def _preset(
        self, choices: list[str], overrides: Sequence[Override], problems: list[str]
    ) -> Preset | None:
        typed = [each for each in overrides if each.key_or_group == "preset"]
        if typed:
            file = None if typed[-1].is_delete() else typed[-1].value()
        else:
            file = self._preset_in_files(tuple(choices))
        if file is None:
            return None
        if (path := Path(self._working_dir, Path(str(file)).expanduser())) not in self._presets:
            try:
                self._presets[path] = read_preset(path)
            except InputError as error:
                raise InputError(*problems, *error.problems) from None
        return self._presets[path]

    def _find_preset_in_files(self, choices: tuple[str, ...]) -> Any:
        try:
            return self.merge_files(list(choices), []).get("preset")
        except InputError:
            return None  # merging will say why

    def _choose_for_validation(
        self, values: Values, overrides: Sequence[Override], problems: list[str]
    ) -> None:
        """An option's name, as in validation.execution_mode=fsdp, becomes that option's keys."""
        for override in filter(_is_choice_for_validation, overrides):
            values["validation"] = values.get("validation") or {}
            store(values, override.key_or_group, override.value())
        for group in validation.GROUPS:
            if isinstance(option := lookup(values, f"validation.{group}"), str):
                unknown: list[str] = []
                chosen = self.merge_files(self._sort([f"{group}={option}"], unknown)[0], problems)
                values["validation"][group] = chosen[group]
                problems += [f"validation.{problem}" for problem in unknown]


def _is_choice_for_validation(override: Override) -> bool:
    is_group = override.key_or_group in [f"validation.{group}" for group in validation.GROUPS]
    return is_group and isinstance(override.value(), str)


def _may_get_buckets(values: Values) -> bool:
    is_padded = lookup(values, "task.skip_padding") or kind_of(values.get("task")) != OWN
    return bool(is_padded) and lookup(values, BUCKETS_KEY) == []
