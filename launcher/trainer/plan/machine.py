"""The hosts and devices that a run gets, and which replica each device serves."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.config.fields import invalid
from launcher.config.hardware import Assignment, HardwareSettings, Resources
from launcher.errors import InputError, Problem, refuse
from launcher.trainer.config import hardware as kinds
from launcher.trainer.config.hardware import GENERATIONS, Slice, Tpu
from launcher.trainer.plan.backend import Backend
from launcher.trainer.plan.gpu import MODELS, GpuModel

# More would take minutes to start, or is a slip of the finger.
MAX_VIRTUAL_DEVICES = 1024
MAX_DEVICES = 65_536


@dataclass(frozen=True)
class Machine:
    kind: str
    backend: Backend
    is_simulated: bool
    hosts: int
    devices_per_host: int
    assignment: Assignment
    slice: Slice | None
    memory_gib: float | None
    peak_tflops: float | None
    gpu: GpuModel | None = None
    is_deterministic: bool = True

    @property
    def platform(self) -> str:
        return "cpu" if self.is_simulated else self.kind

    @property
    def is_described(self) -> bool:
        """Whether the config says enough about the devices to compile for them elsewhere."""
        return not self.is_simulated and bool(self.slice or self.gpu)

    @property
    def resources(self) -> Resources:
        count = 0 if self.platform == "cpu" else self.devices_per_host
        box = (self.slice.generation, self.slice.topology) if self.slice else ()
        return Resources(self.hosts, self.platform, count, *box)

    @property
    def devices_needed(self) -> int:
        return len(self.assignment) * len(self.assignment[0])

    @property
    def devices_requested(self) -> int:
        available = self.hosts * self.devices_per_host
        return self.backend.devices_requested(self.devices_needed, available)


def stated_size(settings: HardwareSettings) -> tuple[int, int | None]:
    """The hosts, and the devices on each unless the plan is to decide."""
    if not isinstance(settings, Tpu):
        return settings.hosts or 1, settings.devices_per_host
    box = Slice.of(settings)
    facts = {"hosts": box.hosts, "devices_per_host": box.chips_per_host}
    refuse(
        invalid(
            f"hardware.{key}",
            getattr(settings, key),
            f"hardware.topology={box.topology} makes it {fact}; leave it out, or name another "
            "topology",
            "hardware.topology",
        )
        for key, fact in facts.items()
        if getattr(settings, key) not in (None, fact)
    )
    return box.hosts, box.chips_per_host


def plan_machine(
    settings: HardwareSettings, backend: Backend, replicas: int, cores: int
) -> Machine:
    """The machine for so many replicas, each of `cores` devices."""
    hosts, per_host = stated_size(settings)
    needed = replicas * cores
    if per_host is None:
        named = [ordinal + 1 for replica in settings.assignment or () for _, ordinal in replica]
        per_host = backend.round_devices(max([math.ceil(needed / hosts), *named]))
    _refuse_too_many(settings, hosts * per_host)
    if needed > hosts * per_host:
        raise InputError(_too_few(settings, backend, replicas, cores, hosts, per_host))

    box = Slice.of(settings) if isinstance(settings, Tpu) else None
    assignment = settings.assignment or _assign(replicas, cores, hosts, per_host, box)
    refuse(_assignment_problems(assignment, replicas, cores, hosts, per_host))
    memory, peak = getattr(settings, "memory_gib", None), getattr(settings, "peak_tflops", None)
    if box is not None:
        generation = GENERATIONS[box.generation]
        memory, peak = memory or generation.memory_gib, peak or generation.peak_tflops
    peak = None if settings.simulate else peak
    machine = Machine(
        settings.kind, backend, settings.simulate, hosts, per_host, assignment, box, memory, peak
    )
    if isinstance(settings, kinds.Gpu):
        model = MODELS[settings.model] if settings.model else None
        return replace(machine, gpu=model, is_deterministic=settings.deterministic)
    return machine


def _refuse_too_many(settings: HardwareSettings, devices: int) -> None:
    is_virtual = settings.simulate or settings.kind == "cpu"
    if devices > (limit := MAX_VIRTUAL_DEVICES if is_virtual else MAX_DEVICES):
        raise InputError(
            Problem(
                f"hardware: {devices:,} {'virtual ' if is_virtual else ''}devices are past the "
                f"limit of {limit:,}; lower batch.replicas or hardware.hosts",
                "hardware",
            )
        )


def _too_few(
    settings: HardwareSettings, backend: Backend, replicas: int, cores: int, hosts: int, each: int
) -> str:
    needed, found = replicas * cores, hosts * each
    fewer = f"batch.replicas={found // cores}" if found >= cores else "fewer stages"
    more = backend.more_devices(needed) or (
        "a larger hardware.topology"
        if isinstance(settings, Tpu)
        else f"hardware.devices_per_host={math.ceil(needed / hosts)}"
    )
    return Problem(
        f"hardware: batch.replicas={replicas} with {cores} per replica needs {needed} devices, "
        f"and {hosts} x hardware.devices_per_host={each} makes {found}; use {fewer}, or {more}",
        "hardware",
        "batch.replicas",
        "hardware.devices_per_host",
    )


def _assign(replicas: int, cores: int, hosts: int, per_host: int, box: Slice | None) -> Assignment:
    path = box.path(cores) if box else [divmod(n, per_host) for n in range(hosts * per_host)]
    share, spare = divmod(replicas * cores, hosts)
    if not spare and (box is None or cores <= per_host):
        # Every host takes the same share, even if the first few could hold it all.
        path = [core for index, core in enumerate(path) if index % per_host < share]
    return tuple(tuple(path[start : start + cores]) for start in range(0, replicas * cores, cores))


def _assignment_problems(
    assignment: Assignment, replicas: int, cores: int, hosts: int, per_host: int
) -> Iterator[str]:
    key = "hardware.assignment"
    if (lengths := [len(replica) for replica in assignment]) != [cores] * replicas:
        yield Problem(
            f"{key}: its replicas have {lengths} devices, but the plan has "
            f"batch.replicas={replicas} of {cores} each; list that many [host, ordinal] pairs, or "
            "write null",
            key,
            "batch.replicas",
        )
        return
    used = Counter(core for replica in assignment for core in replica)
    for (host, ordinal), count in used.items():
        if host >= hosts or ordinal >= per_host:
            last = f"[{hosts - 1},{per_host - 1}]"
            yield Problem(f"{key}: there is no device [{host},{ordinal}]; the last is {last}", key)
        elif count > 1:
            yield Problem(
                f"{key}: names the device [{host},{ordinal}] {count} times; name each once", key
            )
