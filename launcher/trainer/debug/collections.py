"""What the debugger saves and when: the collections, with all that they inherit settled."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from launcher.trainer.debug.hook_file import DEFAULT_INTERVAL, NO_END
from launcher.trainer.debug.settings import CollectionSettings, DebugSettings, HookSettings, Timing

Mode = Literal["TRAIN", "EVAL", "PREDICT", "GLOBAL"]

# Each tensor belongs to one of these by its nature.
PRIMARY = (
    *("weights", "biases", "gradients", "optimizer_variables"),
    *("inputs", "layers", "outputs", "losses", "metrics"),
)
BUILT_IN = (*PRIMARY, "sm_metrics", "all", "default")
ALWAYS_WHOLE = ("losses", "metrics", "sm_metrics")
ONLY_IN_TRAINING = ("gradients", "optimizer_variables")


@dataclass(frozen=True)
class Steps:
    """The listed steps, and the multiples of the interval from `start` to below `end`."""

    interval: int = DEFAULT_INTERVAL
    listed: frozenset[int] = frozenset()
    start: int = 0
    end: int = NO_END

    def __contains__(self, step: int) -> bool:
        return step in self.listed or step in self._multiples(self.start, self.end)

    def next_after(self, step: int) -> int:
        later = self._multiples(max(self.start, step + 1), self.end)[:1]
        return min([*later, *(each for each in self.listed if each > step)], default=NO_END)

    def count_below(self, stop: int) -> int:
        multiples = self._multiples(self.start, min(self.end, stop))
        return len(multiples) + sum(x < stop and x not in multiples for x in self.listed)

    def _multiples(self, start: int, stop: int) -> range:
        return range(start + -start % self.interval, stop, self.interval)


NEVER = Steps(end=0)


@dataclass(frozen=True)
class Collection:
    name: str
    patterns: tuple[str, ...]  # of tensors beyond those whose primary collection it is
    reductions: tuple[str, ...]
    saves_value: bool
    saves_shape: bool
    saves_histogram: bool
    steps: Mapping[Mode, Steps]

    @property
    def saves_anything(self) -> bool:
        return bool(self.reductions or self.saves_value or self.saves_shape)

    def holds(self, name: str, primary: str) -> bool:
        is_primary = primary == self.name.removeprefix("sm_") and self.name in BUILT_IN
        return is_primary or any(re.search(pattern, name) for pattern in self.patterns)


def plan_collections(debug: DebugSettings) -> list[Collection]:
    if not debug.saves:
        return []
    hook = debug.hook
    listed = {name: own for name, own in debug.collections.items() if own is not None}
    names = [*listed, "losses", *["default"] * bool(hook.include_regex)]
    if hook.save_all or "all" in listed:
        names += BUILT_IN
    bare = CollectionSettings.model_construct()
    return [_collection(name, listed.get(name, bare), hook) for name in dict.fromkeys(names)]


def _collection(name: str, own: CollectionSettings, hook: HookSettings) -> Collection:
    inherited = {"default": hook.include_regex, "all": (".*",) * hook.save_all}.get(name, ())
    patterns = (*inherited, *own.include_regex)
    steps = {mode: _steps(own, hook, mode) for mode in get_args(Mode)}
    if name in ONLY_IN_TRAINING:
        steps |= {"EVAL": NEVER, "PREDICT": NEVER}
    if name in ALWAYS_WHOLE:
        return Collection(name, patterns, (), True, False, False, steps)

    # Reductions of its own cut a collection off from all three of the hook's choices.
    levels = [own] if own.reductions is not None else [own, hook]
    reductions, shape = _first("reductions", levels), bool(_first("save_shape", levels))
    value = _first("save_raw_tensor", levels, default=reductions is None and not shape)
    return Collection(name, patterns, reductions or (), value, shape, own.save_histogram, steps)


def _steps(own: CollectionSettings, hook: HookSettings, mode: Mode) -> Steps:
    field = "global_" if mode == "GLOBAL" else mode.lower()
    levels = [getattr(own, field), own, getattr(hook, field), hook]
    return Steps(
        _first("save_interval", levels, DEFAULT_INTERVAL),
        frozenset(_first("save_steps", levels, ())),
        _first("start_step", levels, 0),
        _first("end_step", levels, NO_END),
    )


def _first(key: str, levels: Sequence[Timing | None], default: Any = None) -> Any:
    given = (getattr(level, key) for level in levels if level is not None)
    return next((value for value in given if value is not None), default)
