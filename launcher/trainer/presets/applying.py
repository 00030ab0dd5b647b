"""Putting a preset between the groups' files and the command line."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable

from launcher.config.context import PlanContext
from launcher.config.overrides import settle_alternatives
from launcher.config.values import Values, is_under, store
from launcher.trainer.presets.fitting import Situation, has_key
from launcher.trainer.presets.preset import Preset

SIZES = [f"task.model.{name}" for name in ("num_layers", "hidden_size", "num_heads", "ff_size")]


def apply_preset(
    preset: Preset,
    files: Values,
    changed_groups: Iterable[str],
    override: Callable[[Values], None],
    context: PlanContext,
) -> Values:
    """`override` applies the command line. It is only tried here, to see what it would change."""

    def with_keys(keys: Iterable[str]) -> Values:
        values, keys = copy.deepcopy(files), set(keys)
        for key in (key for key in preset.values if key in keys):
            store(values, key, copy.deepcopy(preset.values[key]))
        settle_alternatives(values, {key for key in keys if preset.values[key] is not None})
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
