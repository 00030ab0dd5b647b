"""What the debugger and the profiler ask of a plan."""

import math
from collections.abc import Container, Iterator

from launcher.config.fields import unused
from launcher.errors import nearest
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.debug.collections import ALWAYS_WHOLE, BUILT_IN, Collection, plan_collections
from launcher.trainer.debug.settings import DebugSettings, UpdateRatio

GRADIENT_RULES = ("vanishing_gradient", "update_ratio", "all_zero", "unchanged")
NOT_ON_AN_IPU = ("gradients", "inputs", "layers", "outputs")
ON_AN_IPU = "an IPU gives only losses, weights and optimizer state"


def check_debug(config: TrainerConfig, typed: Container[str]) -> Iterator[str]:
    """Turning something off leaves its settings behind, so only typed ones count as idle."""
    debug, profile = config.debug, config.profile
    yield from (problem for problem in _idle_keys(config) if problem.partition("=")[0] in typed)
    if not config.log.tensorboard:
        yield from unused(config.log, "log", ["histograms"], "with log.tensorboard=false")
    if config.checkpoint.keep_last == 0 and not config.checkpoint.keep_best:
        yield from unused(config.log, "log", ["histograms"], "with checkpoint.keep_last=0")
    is_past_the_end = profile.start_step >= (config.train.steps or math.inf)
    if profile.steps and is_past_the_end and not config.inference.enabled:
        yield (
            f"profile.start_step={profile.start_step}: is past the run's last step, "
            f"{(config.train.steps or 0) - 1}; lower it"
        )
    for name, rule in debug.rules:
        if isinstance(rule, UpdateRatio) and rule.smallest >= rule.largest:
            yield f"debug.rules.{name}.smallest={rule.smallest:g}: is not below largest; lower it"
    for name, own in debug.collections.items():
        if own and name not in BUILT_IN and not own.include_regex:
            yield (
                f"{_place(debug, name)}: is not built in, and has no include_regex; give it one, "
                f"or did you mean {nearest(name, BUILT_IN)}?"
            )
    if config.hardware.kind == "ipu" and not config.hardware.simulate:
        yield from _ipu(config)


def notes_on_debug(debug: DebugSettings) -> Iterator[str]:
    """Keys that a hook file may hold, and that do nothing upstream or here."""
    listed = {name: own for name, own in debug.collections.items() if own}
    if any(each.global_ for each in (debug.hook, *listed.values())):
        yield "debug: the global.* keys apply to no step, as each is TRAIN, EVAL or PREDICT"
    for name in ALWAYS_WHOLE:
        if name in listed and listed[name].reductions is not None:
            yield f"{_place(debug, name)}: is always saved whole, with no reductions"


def _place(debug: DebugSettings, collection: str) -> str:
    return f"debug.collections.{collection}" + (f" (in {debug.config})" if debug.config else "")


def _idle_keys(config: TrainerConfig) -> Iterator[str]:
    debug = config.debug
    if not config.profile.steps:
        yield from unused(config.profile, "profile", ["start_step"], "without profile.steps")
    for name, rule in debug.rules:
        key = f"debug.rules.{name}"
        if rule.action is None:
            yield from unused(rule, key, list(type(rule).model_fields), f"without {key}.action")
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


def _ipu(config: TrainerConfig) -> Iterator[str]:
    debug, way_out = config.debug, "use debug=health_ipu or hardware.simulate=true"
    asked = [f"debug.rules.{name}" for name in GRADIENT_RULES if name in debug.rules.active()]
    asked += [_place(debug, name) for name in NOT_ON_AN_IPU if debug.collections.get(name)]
    asked += ["debug.hook.save_all"] * debug.hook.save_all
    asked += ["debug.hook.include_workers"] * (debug.hook.include_workers == "all")
    if asked:
        yield f"{', '.join(asked)}: {ON_AN_IPU}; {way_out}"
    if debug.float_checks:
        yield "debug.float_checks=true: an IPU has its own; use hardware.floating_point_exceptions"
    if config.profile.steps or config.profile.memory:
        yield "profile: is for JAX's devices; on an IPU use hardware.reports=true"
    if (size := config.batch.device_iterations) > 1 and not config.inference.enabled:
        yield from _inside_calls(config, size)


def _inside_calls(config: TrainerConfig, size: int) -> Iterator[str]:
    """Cutting a call short to look would change the run, as an IPU holds its rate for a call."""
    debug = config.debug
    of_state = [each for each in plan_collections(debug) if _needs_state(each)]
    steps = [each.steps["TRAIN"] for each in of_state]
    numbers = [number for each in steps for number in (each.interval, *each.listed)]
    numbers += [debug.every_steps] * bool(debug.rules.non_finite.action)
    if not numbers:
        return
    cadences = config.eval, config.checkpoint
    numbers += [each.every_steps or 0 for each in cadences]
    if any(number % size for number in numbers) or any(each.every_epochs for each in cadences):
        yield (
            f"batch.device_iterations={size}: an IPU shows its weights only between calls; make "
            "debug's intervals and steps, eval.every_steps and checkpoint.every_steps multiples "
            f"of {size}, and use no every_epochs"
        )


def _needs_state(collection: Collection) -> bool:
    is_known_on_host = collection.name in (*ALWAYS_WHOLE, "all", "default")
    return bool(collection.patterns) or not is_known_on_host
