"""Putting placement, batch arithmetic, devices and infeed together."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.config.fields import invalid
from launcher.config.values import format_value
from launcher.errors import InputError, Problem, refuse
from launcher.trainer.backends import backend_of
from launcher.trainer.config import layout as modes
from launcher.trainer.config.layout import PipelineSchedule
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.plan.backend import Backend
from launcher.trainer.plan.batch import BatchPlan, divisors, plan_batch
from launcher.trainer.plan.groups import check_groups
from launcher.trainer.plan.infeed import InfeedPlan, check_data_shards, check_infeed, plan_infeed
from launcher.trainer.plan.machine import Machine, plan_machine, stated_size
from launcher.trainer.plan.placement import (
    Placement,
    place_in_stages,
    place_on_one_device,
    split_layers,
)

DEFAULT_STAGES = 2
MAX_LAYERS = 10_000


@dataclass(frozen=True)
class Layout:
    mode: str
    schedule: PipelineSchedule | None
    recompute: bool
    offload_optimizer: bool
    length_buckets: tuple[int, ...]  # rising, and without the full length
    tensor: int  # the devices that share each of a replica's layers
    placement: Placement
    batch: BatchPlan
    machine: Machine
    infeed: InfeedPlan
    evaluation_infeed: InfeedPlan
    has_core_replicas: bool = False  # the launcher has given a CPU's cores replicas of their own
    # The number of held-out examples, if they are too few for a group and so form a smaller one.
    held_out_group: int | None = None

    @property
    def idle_share(self) -> float:
        """The share of a step in which a device waits, if all stages take equally long."""
        if self.schedule in ("grouped", "interleaved"):
            stages = self.placement.stages
            return (stages - 1) / (self.batch.accumulation + stages - 1)
        return 1 - 1 / self.placement.devices


def plan_layout(config: TrainerConfig) -> Layout:
    mode, kind = config.execution_mode, config.infeed.kind
    problems: list[str] = []
    settings, hardware = config.batch, config.hardware
    if config.infeed.benchmark_only and hardware.kind != "cpu":  # it needs no real device
        hardware = hardware.model_copy(update={"simulate": True})
    backend = backend_of(hardware)
    placement = _place(config, backend)
    if config.hardware.assignment and settings.replicas is None:
        settings = settings.model_copy(update={"replicas": len(config.hardware.assignment)})
    settings = backend.batch_settings(config, settings, placement)
    hosts = stated_size(hardware)[0]
    tensor = getattr(mode, "tensor", 1)
    cores = placement.devices * tensor
    replicas = _default_replicas(config, backend, cores)
    batch = plan_batch(settings, config.task, replicas, hosts, problems)
    if (auto := config.auto_layout).micro and auto.replicas:
        accumulation = batch.global_size // (auto.micro * auto.replicas)
        batch = replace(batch, micro=auto.micro, accumulation=accumulation, replicas=auto.replicas)
    problems = problems or list(check_groups(batch, config.task.group_size))
    try:
        machine = plan_machine(hardware, backend, batch.replicas, cores)
    except InputError as error:
        problems = problems or list(backend.check_layout(config, placement, batch))
        raise InputError(*problems, *error.problems) from None
    assignment = machine.assignment
    problems += check_infeed(kind, assignment, hosts, machine.devices_per_host, batch.micro)
    problems = problems or list(backend.check_layout(config, placement, batch))
    refuse(problems or [*_part_of_a_slice(machine, placement), *_across_nodes(machine, tensor)])
    infeed = plan_infeed(kind, assignment, hosts, batch.micro)
    if config.task.data_shards and not (config.inference.enabled or config.task.is_generated):
        refuse(check_data_shards(infeed, config.task.data_shards, batch.global_size))
    schedule: PipelineSchedule | None = "sequential" if isinstance(mode, modes.Sharded) else None
    return Layout(
        mode=mode.kind,
        schedule=mode.schedule if isinstance(mode, modes.Pipeline) else schedule,
        recompute=mode.recompute,
        offload_optimizer=mode.offload_optimizer,
        length_buckets=tuple(
            sorted(set(auto.length_buckets or getattr(mode, "length_buckets", ())))
        ),
        tensor=tensor,
        placement=placement,
        batch=batch,
        machine=machine,
        infeed=infeed,
        evaluation_infeed=plan_infeed(kind, assignment, hosts, batch.micro, evaluating=True),
        has_core_replicas=(auto.replicas or 1) > 1 and config.batch.replicas is None,
    )


def _across_nodes(machine: Machine, tensor: int) -> Iterator[str]:
    """Every layer waits for its tensor group, and between nodes a GPU's links are slow."""
    is_spread = any(len({host for host, _ in each}) > 1 for each in machine.assignment)
    if tensor > 1 and machine.kind == "gpu" and is_spread:
        sizes = " or ".join(map(str, divisors(machine.devices_per_host)))
        reason = f"a tensor group must lie within one node's GPUs; use {sizes}"
        yield invalid("execution_mode.tensor", tensor, reason, "hardware.devices_per_host")


def _part_of_a_slice(machine: Machine, placement: Placement) -> Iterator[str]:
    """A problem if pipelines leave chips of a multi-host TPU slice unused.

    The TPU compiler then fails on collectives within groups.
    """
    chips, cores, replicas = machine.devices_requested, placement.devices, len(machine.assignment)
    is_partial = machine.platform == "tpu" and machine.hosts > 1 and cores * replicas < chips
    if is_partial and cores > 1 and replicas > 1:
        stages = next(each for each in divisors(chips) if each >= cores)
        counts = [
            sum(location.device == core for location in placement.layers) for core in range(stages)
        ]
        padding = f"'execution_mode.layers_per_stage={format_value(counts)}' and " * (
            stages > cores
        )
        yield Problem(
            f"hardware: {replicas} replicas of {cores} stages use only part of the {chips} chips, "
            f"which cannot be compiled across hosts; use {padding}batch.replicas={chips // stages}",
            "hardware",
        )


def _place(config: TrainerConfig, backend: Backend) -> Placement:
    mode, parts, num_layers = config.execution_mode, config.task.parts, config.task.num_layers
    if parts is None:
        if isinstance(mode, modes.Staged | modes.Phased):
            reason = "the task declares no parts; add task.parts, or"
            if config.task.is_batch_task:
                reason = "a BatchTask runs as a whole;"
            reason = f"works layer by layer, and {reason} use replicated or fsdp"
            raise InputError(invalid("execution_mode", mode.kind, reason))
        return Placement()
    if num_layers > MAX_LAYERS:
        raise InputError(
            invalid("task.model.num_layers", num_layers, f"is past the limit of {MAX_LAYERS}")
        )
    if isinstance(mode, modes.Phased):
        return backend.place_in_phases(parts, num_layers)
    if not isinstance(mode, modes.Staged):
        return place_on_one_device(parts, num_layers)
    first = mode.first_layer_device
    if first is None:
        first = backend.first_layer_device(parts)
    counts = split_layers(mode, num_layers, _default_stages(config, backend, first))
    locations = backend.place_parts(config, parts, first, first + len(counts))
    return place_in_stages(locations, counts, first, isinstance(mode, modes.Pipeline))


def _default_stages(config: TrainerConfig, backend: Backend, first_device: int) -> int:
    """As many stages as the hardware has room for, and at most one per layer."""
    hardware, num_layers = config.hardware, config.task.num_layers
    hosts, per_host = stated_size(hardware)
    if hardware.assignment:
        cores = len(hardware.assignment[0])
    elif per_host is None:
        cores = first_device + max(
            DEFAULT_STAGES, hosts if config.infeed.kind == "partitioned" else 0
        )
    elif config.batch.replicas or not _replicas_fill(config, backend):
        cores = hosts * per_host // (config.batch.replicas or 1)
    else:  # replicas will fill each host, so none of its devices may be left over
        cores = max(each for each in divisors(per_host) if each <= first_device + num_layers)
    return min(max(cores - first_device, 1), num_layers)


def _default_replicas(config: TrainerConfig, backend: Backend, cores: int) -> int:
    hosts, per_host = stated_size(config.hardware)
    if not _replicas_fill(config, backend):
        return 1
    if per_host is None:
        return hosts
    if cores <= per_host:
        return hosts * (per_host // cores)
    return max(hosts * per_host // cores, 1)  # each replica spans hosts


def _replicas_fill(config: TrainerConfig, backend: Backend) -> bool:
    """Whether spare devices get more replicas, and not more stages."""
    return backend.fills_with_replicas and config.infeed.kind != "partitioned"
