"""Applying a preset between the groups' files and the command line, without what no longer fits."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from launcher.config.context import PlanContext
from launcher.config.fields import Key
from launcher.config.overrides import choose_alternatives
from launcher.config.schema import keys_with, kind_of, kinds
from launcher.config.values import Values, is_under, lookup, store
from launcher.trainer.presets.preset import Preset
from launcher.trainer.runners.ipu.settings import PHASED_KEYS

SIZES = [f"task.model.{name}" for name in ("num_layers", "hidden_size", "num_heads", "ff_size")]
# These fit the layers into an IPU's memory. Other devices balance them anew.
PLACEMENT = tuple(
    f"execution_mode.{name}" for name in ("layers_per_stage", "first_layer_device", "heads_return")
)
OF_FILES = tuple(
    f"task.{name}"
    for name in (
        *("train_files", "eval_files", "vocab_file", "evaluation_script_file", "init_from"),
        *("duplication_factor", "epochs_in_memory"),
    )
)
LINEAR_END = ("schedule.final_learning_rate", "schedule.decay_every_steps")
# A key that does nothing unless another is on.
SWITCHES = {
    "execution_mode.learning_rate_offset": ["execution_mode.scale_learning_rate"],
    "execution_mode.scale_momentum": ["optimizer.momentum"],
    "execution_mode.momentum_offset": ["execution_mode.scale_momentum", "optimizer.momentum"],
    "execution_mode.dampening_offset": ["execution_mode.scale_momentum", "optimizer.momentum"],
    "checkpoint.every_steps": ["checkpoint.keep_last"],
    "checkpoint.every_epochs": ["checkpoint.keep_last"],
    "schedule.decay_every_steps": ["schedule.final_learning_rate"],
    "schedule.unit": ["schedule.table"],
    "schedule.loss_scale.unit": ["schedule.loss_scale.table"],
}


def apply_preset(
    preset: Preset,
    files: Values,
    changed_groups: Iterable[str],
    override: Callable[[Values], None],
    context: PlanContext,
) -> Values:
    """The files' values with the preset on top.

    `override` applies the command line. It is only tried here, to see what it would change.
    """

    def with_keys(keys: Iterable[str]) -> Values:
        values, keys = copy.deepcopy(files), set(keys)
        for key in (key for key in preset.values if key in keys):
            store(values, key, copy.deepcopy(preset.values[key]))
        choose_alternatives(values, {key for key in keys if preset.values[key] is not None})
        return values

    tried = with_keys(key for key in preset.values if has_key(files, key))
    override(tried)
    situation = Situation(files, tried, {*context.typed, *changed_groups})
    kept = []
    dropped: defaultdict[str, list[str]] = defaultdict(list)
    for key in preset.values:
        if "task.model" in context.typed and key in SIZES:
            dropped["with another task/model"] += preset.sources.get(key, ())
        elif reason := situation.why_not(key):
            dropped[reason] += preset.sources.get(key, ())
        else:
            kept.append(key)

    context.warnings += preset.warnings
    context.notes += preset.notes
    context.notes += [
        f"preset: not applied {reason}: {', '.join(dict.fromkeys(names))}"
        for reason, names in dropped.items()
        if names
    ]
    context.from_preset = {
        key: preset.sources.get(key, []) for key in kept if not is_under(key, *context.typed)
    }
    return with_keys(kept)


@dataclass(frozen=True)
class Situation:
    """Decides which of a preset's keys still apply after the command line's overrides."""

    files: Values  # what the chosen options' files give
    values: Values  # with all of the preset, and then the command line, on top
    typed: Collection[str]  # the keys and groups that the command line names

    def why_not(self, key: str) -> str | None:
        """The circumstance in which the preset's key is not applied, if there is one."""
        if not key.startswith("validation."):
            return self._why_not(key, kind_of(self._get("execution_mode")))
        key = key.removeprefix("validation.")
        if self._get("inference.enabled"):
            return "in inference"
        if key.startswith("execution_mode."):
            if {"execution_mode", "validation.execution_mode"} & set(self.typed):
                return "with another execution_mode"
            return self._on_this_hardware(key)
        mode = self._get("validation.execution_mode.kind")
        return self._why_not(key, mode or kind_of(self._get("execution_mode")))

    def _why_not(self, key: str, mode: str) -> str | None:
        group, _, name = key.partition(".")
        if reason := self._on_this_hardware(key):
            return reason
        if not has_key(self.files, key):
            return f"with {group}={kind_of(self.files.get(group))}" if group in kinds() else "here"
        if group == "hardware" and name in PHASED_KEYS and mode != "phased":
            return f"with execution_mode={mode}"
        if name in ("recompute", "offload_optimizer") and mode == "phased":
            return "with execution_mode=phased"
        return self._in_this_work(key) or self._switched_off(key)

    def _on_this_hardware(self, key: str) -> str | None:
        kind = kind_of(self._get("hardware"))
        if kind == "ipu" and key == "execution_mode.schedule":
            return "on an IPU, where PopART has a schedule of its own"
        is_for_an_ipu = key in PLACEMENT or key.startswith("hardware.")
        return f"on a {kind.upper()}" if is_for_an_ipu and kind != "ipu" else None

    def _in_this_work(self, key: str) -> str | None:
        is_inference, is_validated = self._get("inference.enabled"), self._get("validation")
        if is_inference and is_under(key, *keys_with(Key.TRAINING_ONLY), "eval.max_examples"):
            return "in inference"
        if key.startswith("inference.") and not (is_inference or is_validated):
            return "in training"
        is_table_typed = any(is_under(each, "schedule.table") for each in self.typed)
        if key in LINEAR_END and is_table_typed and LINEAR_END[0] not in self.typed:
            return "with another schedule.table"
        is_scoring_asked = any(is_under(x, "eval", "checkpoint.keep_best") for x in self.typed)
        if key == "eval.max_examples" and (is_scoring_asked or not is_validated):
            return "when the training itself is to be scored"
        if (data := self._get("task.data")) != "files" and key in OF_FILES:
            return f"with task.data={data}"
        return "with files" if key == "task.generated_examples" and data == "files" else None

    def _switched_off(self, key: str) -> str | None:
        if off := [switch for switch in SWITCHES.get(key, ()) if not self._get(switch)]:
            return f"without {off[0]}"
        is_wide = self._get("precision") == "float32"
        reasons = {
            "task.model.relu_leak": self._get("task.model.activation") != "leaky_relu",
            "hardware.feed_forward_slices": self._get("hardware.attention_slices") == 1,
            "hardware.stochastic_rounding": is_wide,
            "hardware.half_partials": is_wide,
            "hardware.projection_slices": not self._get("task.parts.ties")
            or self._get("hardware.embedding_slices") != 1,
            "hardware.synthetic_fill": self._get("task.data") != "synthetic",
            "hardware.constant_weights": not (
                self._get("inference.enabled") or self._get("validation")
            ),
            "hardware.model_version": not lookup(self.files, key),
            "execution_mode.dampening_offset": self._get("optimizer.dampening") == 0,
        }
        return "beside the other options" if reasons.get(key) else None

    def _get(self, key: str) -> Any:
        return lookup(self.values, key)


def has_key(files: Values, key: str) -> bool:
    return key.startswith("validation.") or lookup(files, key, ...) is not ...
