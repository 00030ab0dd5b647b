"""Setting JAX up for a plan, and finding the devices that the plan names."""

import functools
import importlib.util
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from launcher.errors import InputError, MachineProblem, needs_extra
from launcher.trainer.config.hardware import GENERATIONS, Slice
from launcher.trainer.plan.gpu import memory_fraction, peak_tflops
from launcher.trainer.plan.machine import Machine
from launcher.trainer.runners.protocol import Core
from launcher.trainer.runners.xla.compile_cache import use_compile_cache
from launcher.trainer.runners.xla.gpus import describe_gpus
from launcher.trainer.runners.xla.modes.mode import CORE, REPLICA
from launcher.wording import first_line
from launcher.workers.process_group import LOOPBACK, ProcessGroup

# Naming the platforms keeps JAX from falling back to the CPU, and from probing for a TPU.
PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def configure_jax(
    machine: Machine, cache_dir: Path, process_group: ProcessGroup, is_offline: bool
) -> None:
    """Once per process, before any JAX operation. Offline, named devices are only described."""
    if machine.platform == "tpu" and importlib.util.find_spec("libtpu") is None:
        raise InputError(f"hardware: a TPU {needs_extra('tpu')}")
    if machine.platform == "gpu":
        memory_fraction()  # JAX answers a bad one with a traceback, and then finds no GPU
    is_host_only = not machine.backend.uses_xla or (is_offline and machine.is_described)
    platform = "cpu" if is_host_only else machine.platform
    jax.config.update("jax_platforms", PLATFORMS[platform])
    if machine.platform == "cpu":
        devices = machine.hosts * machine.devices_per_host // process_group.size
        jax.config.update("jax_num_cpu_devices", devices)
    if not is_offline:  # a cached program no longer knows how much memory it needs
        use_compile_cache(cache_dir / "xla")
    if process_group.size > 1:
        _connect(machine, process_group)


def _connect(machine: Machine, process_group: ProcessGroup) -> None:
    host, port = process_group.rendezvous_address()
    is_one_machine = host == LOOPBACK
    # Processes that share a machine share out its GPUs.
    first = process_group.local_rank() * machine.devices_per_host
    gpus = list(range(first, first + machine.devices_per_host))
    # Otherwise JAX takes SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    _bypass_proxy(host)
    jax.distributed.initialize(
        coordinator_address=f"{host}:{port}",
        coordinator_bind_address=f"{LOOPBACK}:{port}" if is_one_machine else None,
        num_processes=process_group.size,
        process_id=process_group.rank,
        local_device_ids=gpus if machine.platform == "gpu" else None,
        cluster_detection_method="deactivate",
    )
    if is_one_machine:
        _bind_gloo_to_loopback()


def _bypass_proxy(host: str) -> None:
    """gRPC would send for the coordinator through an inherited http_proxy, and time out. The proxy
    stays in force for everything else, such as trackers and downloads.
    """
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    os.environ["no_grpc_proxy"] = f"{exempt},{host}" if exempt else host  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)


def _bind_gloo_to_loopback() -> None:
    # Gloo listens on the host name's address, and JAX has no public setting for that.
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    client: Any = distributed.global_state.client
    gloo = _jax.make_gloo_tcp_collectives(client, hostname=LOOPBACK)
    make_client = functools.partial(xla_bridge.make_cpu_client, collectives=gloo)
    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)


@functools.cache
def connect_devices(mesh: Mesh, process_group: ProcessGroup) -> None:
    """Make the first collective over each of the mesh's axes, with all ranks at the same point.

    Gloo connects a group of CPU devices at its first collective, and waits only 30 seconds for
    them. Inside a step, one rank's slower compile or input would end the run.
    """
    if process_group.size == 1 or mesh.devices.flat[0].platform != "cpu":
        return

    def sums() -> list[jax.Array]:
        place = jax.lax.axis_index((REPLICA, CORE))
        return [jax.lax.psum(place, axes) for axes in (REPLICA, CORE, (REPLICA, CORE))]

    mapped = jax.shard_map(sums, mesh=mesh, in_specs=(), out_specs=P(), check_vma=False)
    compiled = jax.jit(mapped).lower().compile()
    process_group.all_gather(None)
    jax.block_until_ready(compiled())


def find_mesh(machine: Machine) -> Mesh:
    """Refuses devices that differ from the config."""
    way_out = "choose the hardware option that fits, or set hardware.simulate=true"
    if machine.platform == "gpu" and not machine.gpu:
        way_out += ". plan --compile needs no GPU for a named one, such as hardware=gpu_h100"
    found: str | None
    try:
        devices = _devices()
    except RuntimeError as error:
        found = first_line(error) or "none"
    else:
        found = _mismatch(machine, devices)
    if found:
        name = machine.slice.topology + " TPU" if machine.slice else machine.platform.upper()
        name = machine.gpu.device_kind if machine.gpu else name
        extra = 'install ".[cuda]", ' if machine.platform == "gpu" else ""
        text = (
            f"hardware: the config has {machine.hosts} x {machine.devices_per_host} devices "
            f"({name}), but JAX found: {found}; {extra}{way_out}"
        )
        raise InputError(MachineProblem(text, "hardware"))
    return make_mesh(machine, devices)


def _devices() -> Sequence[Any]:
    """JAX logs a traceback for a plugin that cannot start, and then raises something vaguer."""

    def keep_quiet(record: logging.LogRecord) -> bool:
        causes.extend([record.exc_info[1]] if record.exc_info else [])
        return not record.exc_info

    causes: list[BaseException | None] = []
    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(keep_quiet)
    try:
        return jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise RuntimeError(causes[0] if causes else error) from None
    finally:
        logger.removeFilter(keep_quiet)


def _mismatch(machine: Machine, devices: Sequence[Any]) -> str | None:
    """A machine may have more GPUs than the run uses, but a TPU slice has to be the one named."""
    box, count = machine.slice, machine.hosts * machine.devices_per_host
    fits = devices[0].platform == machine.platform and len(devices) >= count
    if fits and box and machine.platform == "tpu":
        corner = tuple(1 + np.max([device.coords for device in devices], axis=0))
        kind = GENERATIONS[box.generation].device_kind
        fits = (len(devices), corner, devices[0].device_kind) == (count, box.bounds, kind)
    if fits and machine.gpu and machine.platform == "gpu":
        fits = bool(re.search(machine.gpu.name_pattern, devices[0].device_kind))
    return None if fits else f"{len(devices)} x {devices[0].device_kind}"


def make_mesh(machine: Machine, devices: Sequence[Any]) -> Mesh:
    if machine.slice and machine.platform == "tpu":
        # A TPU's ids are not contiguous within a host, so go by where the chips are.
        located = {machine.slice.locate(device.coords): device for device in devices}
    else:
        ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
        located = {divmod(n, machine.devices_per_host): each for n, each in enumerate(ordered)}
    grid = [[located[core] for core in replica] for replica in machine.assignment]
    return Mesh(np.array(grid), (REPLICA, CORE))


def own_devices(machine: Machine, mesh: Mesh) -> dict[Core, Any]:
    """This process's: those of one host under MPI, and otherwise all."""
    cores = (core for replica in machine.assignment for core in replica)
    devices = zip(cores, mesh.devices.flat, strict=True)
    return {core: each for core, each in devices if each.process_index == jax.process_index()}


def described_mesh(machine: Machine) -> Mesh:
    """Of the TPU slice or the GPUs that the config names, whatever this machine has."""
    if machine.gpu:
        devices = describe_gpus(machine.gpu, machine.hosts, machine.devices_per_host)
    else:
        assert machine.slice is not None
        devices = describe_tpu(machine.slice)
    return make_mesh(machine, devices)


def describe_tpu(box: Slice) -> Sequence[Any]:
    """Devices that can be compiled for and not run on. This loads libtpu."""
    from jax.experimental.topologies import get_topology_desc

    options: dict[str, Any] = {"chips_per_host_bounds": box.host_bounds}
    if box.generation == "v4":
        options["chip_config_name"] = "megacore"  # one device per chip
    try:
        return get_topology_desc(f"{box.generation}:{box.topology}", "tpu", **options).devices
    except RuntimeError as error:
        raise InputError(f"hardware.topology={box.topology}: {error}; name another slice") from None


def memory_limit(machine: Machine, mesh: Mesh) -> int:
    """In bytes per device."""
    if machine.memory_gib:
        return int(machine.memory_gib * 2**30)
    if machine.gpu:
        return machine.gpu.usable_bytes()
    if machine.platform == "gpu":
        return mesh.devices.flat[0].memory_stats()["bytes_limit"]
    return psutil.virtual_memory().total // mesh.size


def peak_flops(machine: Machine, mesh: Mesh) -> float | None:
    """Of all the devices in use together."""
    tflops = machine.peak_tflops or peak_tflops(mesh.devices.flat[0].device_kind)
    return tflops * 1e12 * mesh.size if tflops else None
