"""The debugger's and the profiler's part in planning: checks, notes and resumed keys."""

import math
from collections.abc import Collection, Iterator, Sequence

from launcher.config.fields import invalid, unused, unused_without
from launcher.config.override_lines import key_of
from launcher.config.values import is_under
from launcher.errors import Problem, keys_of, nearest
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.debug.collections import ALWAYS_WHOLE, BUILT_IN
from launcher.trainer.debug.settings import DebugSettings, UpdateRatio


def check_debug(config: TrainerConfig, typed: Collection[str]) -> Iterator[str]:
    """The problems of `debug` and `profile`. An unused key is one only if the user typed it."""
    debug, profile = config.debug, config.profile
    if any(is_under(key, "debug", "profile") for key in typed):
        yield from (problem for problem in _unused_keys(config) if keys_of(problem)[0] in typed)
    if not dict(config.log).get("tensorboard"):  # a tracker's key comes from its entry point
        yield from unused(config.log, "log", ["histograms"], "with log.tensorboard=false")
    if config.checkpoint.keep_last == 0 and not config.checkpoint.keep_best:
        yield from unused(config.log, "log", ["histograms"], "with checkpoint.keep_last=0")
    is_past_the_end = profile.start_step >= (config.train.steps or math.inf)
    if profile.steps and is_past_the_end and not config.inference.enabled:
        yield invalid(
            "profile.start_step",
            profile.start_step,
            f"is past the run's last step, {(config.train.steps or 0) - 1}; lower it",
        )
    for name, rule in debug.rules:
        if isinstance(rule, UpdateRatio) and rule.smallest >= rule.largest:
            yield invalid(
                f"debug.rules.{name}.smallest",
                f"{rule.smallest:g}",
                "is not below largest; lower it",
            )
    for name, own in debug.collections.items():
        if own and name not in BUILT_IN and not own.include_regex:
            yield Problem(
                f"{collection_key(debug, name)}: is not built in, and has no include_regex; give "
                f"it one, or did you mean {nearest(name, BUILT_IN)}?",
                f"debug.collections.{name}",
            )


def notes_on_debug(debug: DebugSettings) -> Iterator[str]:
    """Notes on keys that a hook file may hold, and that do nothing upstream or here."""
    listed = {name: own for name, own in debug.collections.items() if own}
    if any(each.global_ for each in (debug.hook, *listed.values())):
        yield "debug: the global.* keys apply to no step, as each is TRAIN, EVAL or PREDICT"
    for name in ALWAYS_WHOLE:
        if name in listed and listed[name].reductions is not None:
            yield f"{collection_key(debug, name)}: is always saved whole, with no reductions"


def collection_key(debug: DebugSettings, collection: str) -> str:
    return f"debug.collections.{collection}" + (f" (in {debug.config})" if debug.config else "")


def _unused_keys(config: TrainerConfig) -> Iterator[str]:
    debug = config.debug
    if not config.profile.steps:
        yield from unused_without(config.profile, "profile", ["start_step"], "profile.steps")
    for name, rule in debug.rules:
        key = f"debug.rules.{name}"
        if rule.action is None:
            yield from unused_without(rule, key, list(type(rule).model_fields), f"{key}.action")
        elif config.inference.enabled and name not in ("non_finite", "stalled"):
            yield from unused(rule, key, ["action"], "with inference.enabled=true")
        elif name == "overfit" and config.eval.max_examples == 0:
            yield from unused(rule, key, ["action"], "with eval.max_examples=0")
    if not debug.rules.active():
        yield from unused(debug, "debug", ["ignore"], "without a rule, as in debug=health")
        if not debug.saves:
            yield from unused(debug, "debug", ["every_steps"], "with debug=off")
    if not debug.saves:
        yield from unused(debug, "debug", ["output_dir"], "while nothing is saved")


def kept_debug_lines(
    before: TrainerConfig, earlier: Sequence[str], new: Sequence[str]
) -> Iterator[str]:
    """The overrides that a resume keeps, as the debugger's keys mean the same in every option."""
    keys, debug = set(map(key_of, new)), before.debug
    if "debug" in keys and "debug=off" not in new:
        yield from (line for line in earlier if key_of(line).startswith("debug."))
    elif "debug.every_steps" in keys and debug.hook.save_interval == debug.every_steps:
        yield "debug.hook.save_interval=${debug.every_steps}"  # freezing had cut this tie
