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
    """Save at the multiples of this; null is 500."""
    save_steps: Annotated[tuple[Step, ...], LISTED] | None = None
    """Save at these steps too."""
    start_step: Step | None = None
    """The interval holds from this step on."""
    end_step: Step | None = None
    """The interval holds below this step."""


class Saving(Timing):
    train: Timing | None = None
    """The four keys of timing, for training alone."""
    eval: Timing | None = None
    """The same for evaluation, in which each batch is a step."""
    predict: Timing | None = None
    """The same for inference."""
    global_: Timing | None = Field(None, alias="global")
    """A hook file may have these, but no step here is outside the three modes."""
    include_regex: Patterns = ()
    """The patterns of the collection called default."""
    reductions: Reductions | None = None
    """Such as [mean, abs_max, l2_norm]; null saves whole tensors."""
    save_raw_tensor: bool | None = None
    """Save the whole tensor too; null is true without reductions or save_shape."""
    save_shape: bool | None = None
    """Save the shape, even if nothing else."""


class CollectionSettings(Saving):
    save_histogram: bool = True


class HookSettings(Saving):
    save_all: bool = False
    """Save every tensor."""
    include_workers: Annotated[Literal["one", "all"], LOWERED] = "one"
    """all saves each replica's inputs and outputs apart."""
    export_tensorboard: bool = False
    """Write histograms and scalars of what is saved."""
    tensorboard_dir: Annotated[Text | None, Key.PATH] = None
    """Where they go, in a folder for each run; null is beside the tensors."""


class Rule(Settings):
    action: Action | None = None
    """warn or stop, when the rule fires; null turns it off."""


class NonFinite(Rule):
    only_nan: bool = False
    """Let infinity pass."""


class VanishingGradient(Rule):
    threshold: Positive = 1e-7
    """The least mean absolute value that a gradient may have."""
    patience: Count = 2
    """How many looks in a row must find it."""


class UpdateRatio(Rule):
    smallest: NonNegative = 1e-8
    """The least ratio of the update's L2 norm to the weight's."""
    largest: Positive = 10.0
    """The greatest such ratio."""
    patience: Count = 2
    """How many looks in a row must find it."""


class AllZero(Rule):
    percent: Annotated[Positive, Field(le=100)] = 100.0
    """The share of its elements that must be zero."""
    patience: Count = 2
    """How many looks in a row must find it."""


class Unchanged(Rule):
    patience: Count = 3
    """How many looks in a row must find it."""


class LossNotDecreasing(Rule):
    steps: Count = 500
    """The length of a stretch."""
    percent: NonNegative = 0.1
    """The least fall that counts."""


class Overfit(Rule):
    ratio: NonNegative = 0.1
    """The share by which it must be above."""
    patience: Count = 2
    """How many evaluations in a row must find it."""


class Stalled(Rule):
    seconds: Annotated[Positive, Field(ge=1)] = 1800.0
    """How long there must be no progress."""


class RuleSettings(Settings):
    non_finite: Annotated[NonFinite, Key.TRAINER_ONLY] = NonFinite.model_construct()
    """Fires when a tensor holds NaN or infinity."""
    vanishing_gradient: Annotated[VanishingGradient, Key.TRAINER_ONLY] = (
        VanishingGradient.model_construct()
    )
    """Fires when a gradient is tiny."""
    update_ratio: Annotated[UpdateRatio, Key.TRAINER_ONLY] = UpdateRatio.model_construct()
    """Fires when a step's update is out of proportion to its weight."""
    all_zero: Annotated[AllZero, Key.TRAINER_ONLY] = AllZero.model_construct()
    """Fires when a weight or gradient is zeros."""
    unchanged: Annotated[Unchanged, Key.TRAINER_ONLY] = Unchanged.model_construct()
    """Fires when a step leaves a trained parameter as it was."""
    loss_not_decreasing: Annotated[LossNotDecreasing, Key.TRAINER_ONLY] = (
        LossNotDecreasing.model_construct()
    )
    """Fires when the mean loss of one stretch is no lower than that of the last."""
    overfit: Annotated[Overfit, Key.TRAINER_ONLY] = Overfit.model_construct()
    """Fires when the held-out loss is above the training loss."""
    stalled: Stalled = Stalled.model_construct()
    """Fires when the run makes no progress."""

    def active(self) -> dict[str, Rule]:
        return {name: rule for name, rule in self if rule.action}


class DebugSettings(Settings):
    config: Annotated[Text | None, Key.TRAINER_ONLY | Key.TEXT] = None
    """A SageMaker Debugger hook JSON, in place of hook and collections; null reads
    $SMDEBUG_CONFIG_FILE_PATH."""
    output_dir: Annotated[Text | None, Key.TRAINER_ONLY | Key.PATH] = None
    """Each run's tensors get a folder in here; null keeps them in the run's own."""
    every_steps: Annotated[Count, Key.TRAINER_ONLY | Key.TRAINING_ONLY] = 100
    """The rules look at weights and gradients this often."""
    ignore: Annotated[Patterns, Key.TRAINER_ONLY] = ()
    """Regular expressions of tensors that no rule looks at."""
    float_checks: Annotated[bool, Key.TRAINER_ONLY | Key.TRAINING_ONLY] = False
    """When a run diverges, find the operation that made the first NaN or infinity."""
    eager: Annotated[bool, Key.TRAINER_ONLY | Key.TRAINING_ONLY] = False
    """Also run the task's code untraced before each step, so that breakpoint() shows values."""
    hook: Annotated[HookSettings, Key.TRAINER_ONLY] = HookSettings.model_construct()
    # `~debug.collections.NAME` leaves None.
    collections: Annotated[dict[Text, CollectionSettings | None], Key.TRAINER_ONLY] = {}
    """What to save, by name; each takes the keys of hook down to save_shape, and save_histogram."""
    rules: RuleSettings = RuleSettings.model_construct()

    @property
    def saves(self) -> bool:
        has_hook = any(map(self.hook.differs_from_default, HookSettings.model_fields))
        return bool(self.config or has_hook or any(self.collections.values()))


class ProfileSettings(Settings):
    steps: Index = 0
    """Record a JAX trace of this many steps, or in inference batches."""
    start_step: Index = 10
    """The first step of the trace."""
    memory: bool = False
    """Write how much memory the compiled step needs."""
