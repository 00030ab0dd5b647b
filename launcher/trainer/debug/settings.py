"""The debugger's settings. Those of `hook` and `collections` are SageMaker Debugger's own."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from launcher.config.fields import NUMBER, Count, Index, Key, NonNegative, Positive, Settings, Text
from launcher.errors import nearest

_PLAIN = ("min", "max", "mean", "std", "variance", "sum", "prod", "l1_norm", "l2_norm")
REDUCTIONS = (*_PLAIN, *(f"abs_{name}" for name in _PLAIN))

# A comma separates patterns, except in {1,2} or [a,b], or after a backslash.
ITEM = re.compile(r"(?:\\.|\{\d*,\d*\}|\[[^\]]*\]|[^,])+")


def _items(value: Any) -> Any:
    """A list may also be one value, or text with commas."""
    items = ITEM.findall(value) if isinstance(value, str) else value
    items = items if isinstance(items, list | tuple) else [items]
    stripped = (item.strip() if isinstance(item, str) else item for item in items)
    return [item for item in stripped if item != ""]


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _reduction(name: str) -> str:
    if name not in REDUCTIONS:
        raise ValueError(f"is no reduction; did you mean {nearest(name, REDUCTIONS)}?")
    return name


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is no regular expression ({error}); write .* for any text") from None
    return text


LISTED, LOWERED = BeforeValidator(_items), BeforeValidator(_lowered)
Step = Annotated[int, Field(ge=0), NUMBER]
Patterns = Annotated[tuple[Annotated[Text, AfterValidator(_pattern)], ...], LISTED]
Reductions = Annotated[tuple[Annotated[str, LOWERED, AfterValidator(_reduction)], ...], LISTED]
Action = Literal["warn", "stop"]


class Timing(Settings):
    """What is null here is looked for one level further out."""

    save_interval: Annotated[Step, Field(ge=1)] | None = None
    save_steps: Annotated[tuple[Step, ...], LISTED] | None = None
    start_step: Step | None = None
    end_step: Step | None = None


class Saving(Timing):
    train: Timing | None = None
    eval: Timing | None = None
    predict: Timing | None = None
    global_: Timing | None = Field(None, alias="global")
    include_regex: Patterns = ()
    reductions: Reductions | None = None
    save_raw_tensor: bool | None = None
    save_shape: bool | None = None


class CollectionSettings(Saving):
    save_histogram: bool = True


class HookSettings(Saving):
    save_all: bool = False
    include_workers: Annotated[Literal["one", "all"], LOWERED] = "one"
    export_tensorboard: bool = False
    tensorboard_dir: Annotated[Text | None, Key.PATH] = None


class Rule(Settings):
    action: Action | None = None


class NonFinite(Rule):
    only_nan: bool = False


class VanishingGradient(Rule):
    threshold: Positive = 1e-7
    patience: Count = 2


class UpdateRatio(Rule):
    smallest: NonNegative = 1e-8
    largest: Positive = 10.0
    patience: Count = 2


class AllZero(Rule):
    percent: Annotated[Positive, Field(le=100)] = 100.0
    patience: Count = 2


class Unchanged(Rule):
    patience: Count = 3


class LossNotDecreasing(Rule):
    steps: Count = 500
    percent: NonNegative = 0.1


class Overfit(Rule):
    ratio: NonNegative = 0.1
    patience: Count = 2


class Stalled(Rule):
    seconds: Annotated[Positive, Field(ge=1)] = 1800.0


class RuleSettings(Settings):
    non_finite: Annotated[NonFinite, Key.TRAINER_ONLY] = NonFinite.model_construct()
    vanishing_gradient: Annotated[VanishingGradient, Key.TRAINER_ONLY] = (
        VanishingGradient.model_construct()
    )
    update_ratio: Annotated[UpdateRatio, Key.TRAINER_ONLY] = UpdateRatio.model_construct()
    all_zero: Annotated[AllZero, Key.TRAINER_ONLY] = AllZero.model_construct()
    unchanged: Annotated[Unchanged, Key.TRAINER_ONLY] = Unchanged.model_construct()
    loss_not_decreasing: Annotated[LossNotDecreasing, Key.TRAINER_ONLY] = (
        LossNotDecreasing.model_construct()
    )
    overfit: Annotated[Overfit, Key.TRAINER_ONLY] = Overfit.model_construct()
    stalled: Stalled = Stalled.model_construct()

    def active(self) -> dict[str, Rule]:
        return {name: rule for name, rule in self if rule.action}


class DebugSettings(Settings):
    config: Annotated[Text | None, Key.TRAINER_ONLY | Key.TEXT] = None
    output_dir: Annotated[Text | None, Key.TRAINER_ONLY | Key.PATH] = None
    every_steps: Annotated[Count, Key.TRAINER_ONLY | Key.TRAINING_ONLY] = 100
    ignore: Annotated[Patterns, Key.TRAINER_ONLY] = ()
    float_checks: Annotated[bool, Key.TRAINER_ONLY | Key.TRAINING_ONLY] = False
    hook: Annotated[HookSettings, Key.TRAINER_ONLY] = HookSettings.model_construct()
    # `~debug.collections.NAME` leaves None.
    collections: Annotated[dict[Text, CollectionSettings | None], Key.TRAINER_ONLY] = {}
    rules: RuleSettings = RuleSettings.model_construct()

    @property
    def saves(self) -> bool:
        has_hook = any(map(self.hook.differs_from_default, HookSettings.model_fields))
        return bool(self.config or has_hook or any(self.collections.values()))


class ProfileSettings(Settings):
    steps: Index = 0
    start_step: Index = 10
    memory: bool = False
