"""What planning asks of the backend that will run the plan. It needs no JAX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from launcher.config.fields import invalid
from launcher.config.hardware import HardwareSettings
from launcher.config.task import Parts
from launcher.trainer.config.layout import Pipeline, Staged
from launcher.trainer.config.schedule import LossScaleSettings
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.config.sections import BatchSettings
from launcher.trainer.plan.batch import BatchPlan
from launcher.trainer.plan.placement import Location, Placement, place_in_phases

if TYPE_CHECKING:
    from launcher.trainer.plan.layout import Layout


@dataclass(frozen=True)
class Backend:
    """XLA's rules, for CPUs, GPUs and TPUs. Another backend overrides those that differ.

    A backend is part of the program, so its fields decide which runs share a compile.
    """

    # Whether replicas are added until they fill the hardware, when `batch.replicas` is left open.
    fills_with_replicas: ClassVar[bool] = True
    # The keys of `hardware` that only `execution_mode=phased` reads.
    phased_keys: ClassVar[Sequence[str]] = ()

    @property
    def runtime(self) -> str:
        """The name in `runners.runtimes.RUNTIMES` of what runs the plan."""
        return "xla"

    @property
    def uses_xla(self) -> bool:
        """Whether the steps run on JAX's own devices."""
        return self.runtime == "xla"

    @property
    def stochastic_rounding(self) -> bool:
        """Whether the weights stay in float16, and their updates are rounded at random."""
        return False

    def check(self, config: TrainerConfig) -> Iterator[str]:
        """The problems that this backend has with a config."""
        if isinstance(mode := config.execution_mode, Staged) and mode.heads_return:
            yield invalid(
                "execution_mode.heads_return",
                True,
                f"a {config.hardware.kind.upper()} keeps the heads on the last device; leave it "
                "out",
            )

    def check_layout(
        self, config: TrainerConfig, placement: Placement, batch: BatchPlan
    ) -> Iterator[str]:
        """The problems that show only once the parts are placed and the batch is split."""
        return iter(())

    def notes(self, config: TrainerConfig, layout: "Layout") -> Iterator[str]:
        """What a user should know about a valid plan on this backend."""
        is_staged = isinstance(config.execution_mode, Pipeline) and layout.placement.stages > 1
        if is_staged and layout.batch.accumulation == 1 and not config.inference.enabled:
            yield (
                "with one micro batch per step the stages cannot overlap; raise batch.accumulation"
            )

    def loss_scale(self, config: TrainerConfig) -> LossScaleSettings:
        """The config's loss scale, with `dynamic` decided."""
        settings = config.schedule.loss_scale
        if settings.dynamic is not None:
            return settings
        is_open = settings.value is None and not settings.table
        return settings.model_copy(update={"dynamic": config.precision == "float16" and is_open})

    def batch_settings(
        self, config: TrainerConfig, settings: BatchSettings, placement: Placement
    ) -> BatchSettings:
        """The settings, with the open factors that this backend decides filled in."""
        return settings

    def first_layer_device(self, parts: Parts) -> int:
        """The default of `execution_mode.first_layer_device`."""
        return 0

    def place_parts(
        self, config: TrainerConfig, parts: Parts, first_layer_device: int, devices: int
    ) -> dict[str, Location]:
        """Where the parts before and after the layers go, in a replica of so many devices."""
        # XLA gives the last device a copy of any tied weight, so nothing has to travel back.
        last = Location(devices - 1, devices - 1)
        return dict.fromkeys(parts.before, Location()) | dict.fromkeys(parts.after, last)

    def place_in_phases(self, parts: Parts, num_layers: int) -> Placement:
        return place_in_phases(parts, num_layers, devices=1)

    def round_devices(self, count: int) -> int:
        """The fewest devices that can be attached, and are at least so many."""
        return count

    def devices_requested(self, needed: int, available: int) -> int:
        """How many of the hardware's devices a run takes for itself."""
        return available

    def more_devices(self, needed: int) -> str | None:
        """The advice for hardware that is too small, unless it is to raise the device count."""
        return None

    def sized_hardware(self, devices: int) -> HardwareSettings | None:
        """Hardware of a size that exists, if the config leaves the size open and may not."""
        return None
