"""Which device of a replica, and which stage or phase, each part and layer of a task gets."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from launcher.config.fields import invalid
from launcher.config.task import Parts
from launcher.config.values import format_value
from launcher.errors import InputError
from launcher.trainer.config.layout import Staged


@dataclass(frozen=True)
class Location:
    device: int = 0
    stage: int = 0
    phase: int | None = None


@dataclass(frozen=True)
class Placement:
    parts: Mapping[str, Location] = field(default_factory=dict)
    layers: Sequence[Location] = ()
    devices: int = 1

    @property
    def stages(self) -> int:
        return 1 + max(
            (location.stage for location in [*self.parts.values(), *self.layers]), default=0
        )


def place_on_one_device(parts: Parts | None, num_layers: int) -> Placement:
    if parts is None:
        return Placement()
    return Placement(
        dict.fromkeys([*parts.before, *parts.after], Location()), [Location()] * num_layers
    )


def split_layers(settings: Staged, num_layers: int, default_stages: int) -> list[int]:
    """How many layers each device of the stack gets."""
    given = settings.layers_per_stage
    if isinstance(given, int):
        return [min(given, num_layers - start) for start in range(0, num_layers, given)]
    if given is None:
        stages = settings.stages or default_stages
        if stages > num_layers:
            raise InputError(
                invalid(
                    "execution_mode.stages",
                    stages,
                    f"is more than task.model.num_layers={num_layers}; use at most {num_layers}",
                    "task.model.num_layers",
                )
            )
        return _balanced(num_layers, stages)
    if sum(given) != num_layers:
        balanced = _balanced(num_layers, len(given) or 1)
        raise InputError(
            invalid(
                "execution_mode.layers_per_stage",
                given,
                f"sums to {sum(given)}, but task.model.num_layers={num_layers}; use "
                f"{format_value(balanced)}, say",
                "task.model.num_layers",
            )
        )
    return list(given)


def _balanced(num_layers: int, stages: int) -> list[int]:
    # The spare layers go to the first stages, since the last one also runs the heads.
    each, spare = divmod(num_layers, stages)
    return [each + (stage < spare) for stage in range(stages)]


def place_in_stages(
    locations: Mapping[str, Location], counts: Sequence[int], first_device: int, is_pipeline: bool
) -> Placement:
    """Adds the layers to the parts. Without a pipeline the devices take turns, in one stage."""
    devices = first_device + len(counts)
    layers = [
        Location(device, device)
        for device, count in enumerate(counts, start=first_device)
        for _ in range(count)
    ]
    if not is_pipeline:
        locations = {name: Location(location.device) for name, location in locations.items()}
        layers = [Location(location.device) for location in layers]
    return Placement(locations, layers, devices)


def place_in_phases(
    parts: Parts, num_layers: int, devices: int, phases_per_layer: int = 1, table_slices: int = 1
) -> Placement:
    """Phases alternate between the devices. A location names the first phase of its part or layer.

    A backend may cut a layer into several phases, and the first part's table into slices.
    """
    # A sliced table leaves phases 0 and 1 to its input, and its tied reader is sliced too.
    phases = {parts.before[0]: 0 if table_slices == 1 else 2}
    counter = itertools.count(phases[parts.before[0]] + table_slices)
    phases |= {name: next(counter) for name in parts.before[1:]}
    first_layer = next(counter)
    layers = [first_layer + index * phases_per_layer for index in range(num_layers)]

    # A tied part shares its phase with the parts that lead up to it.
    phase = first_layer + num_layers * phases_per_layer
    last_tied = max((parts.after.index(name) for name in parts.ties), default=-1)
    for index, name in enumerate(parts.after):
        is_sliced = name in parts.ties and table_slices > 1
        phases[name] = phase + is_sliced
        phase += (index >= last_tied) + is_sliced * table_slices

    return Placement(
        {name: Location(phase % devices, 0, phase) for name, phase in phases.items()},
        [Location(phase % devices, 0, phase) for phase in layers],
        devices,
    )
