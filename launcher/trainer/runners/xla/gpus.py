"""What XLA is told about GPUs: how to compile for them, and what an absent one is like."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from launcher.errors import InputError
from launcher.trainer.plan.gpu import GpuModel
from launcher.trainer.plan.machine import Machine
from launcher.wording import first_line


def compiler_options(machine: Machine) -> dict[str, Any]:
    """XLA's options for every program on the plan's devices. Only GPUs have any."""
    if machine.platform != "gpu":
        return {}
    # Sharded autotuning waits for every process, also for one that has found the program in the
    # compile cache and so never joins in.
    options = {"xla_gpu_shard_autotuning": False}
    if machine.is_deterministic:
        options["xla_gpu_exclude_nondeterministic_ops"] = True
        # That turns autotuning off, and untuned Triton kernels cannot be built for some shapes of
        # matrix product. cuBLAS takes any.
        options["xla_gpu_enable_triton_gemm"] = False
    return options


@contextmanager
def naming_the_determinism_key(machine: Machine) -> Iterator[None]:
    """Explain a compile that XLA refuses because an operation has no deterministic form."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        is_asked = machine.platform == "gpu" and machine.is_deterministic
        if not (is_asked and "determinis" in str(error).lower()):
            raise
        raise InputError(
            "hardware.deterministic=true: the model has an operation with no deterministic form on "
            f"a GPU ({first_line(error)[:300]}); replace it, or set hardware.deterministic=false, "
            "which gives up bit-identical results"
        ) from None


def describe_gpus(model: GpuModel, hosts: int, gpus_per_host: int) -> Sequence[Any]:
    """Devices that can be compiled for and not run on. This needs no GPU and no driver."""
    from jax.experimental.topologies import get_topology_desc

    topology = f"1x{hosts}x{gpus_per_host}"
    return get_topology_desc(
        platform="cuda", target_config=_target_config(model), topology=topology
    ).devices


def _target_config(model: GpuModel) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    architecture = model.architecture
    features = "ACCELERATED_FEATURES" if architecture.compute_capability >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{model.device_kind}"
        dnn_version_info {{ major: 9 minor: 8 }}
        runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{
                major: {architecture.compute_capability} feature_extension: {features}
            }}
            core_count: {model.cores}
            fpus_per_core: {architecture.fpus_per_core}
            clock_rate_ghz: {model.clock_ghz}
            device_memory_size: {model.memory_bytes}
            memory_bandwidth: {model.memory_gb_per_second * 10**9}
            l2_cache_size: {int(model.l2_cache_mib * 2**20)}
            shared_memory_per_core: {architecture.shared_memory_per_core}
            shared_memory_per_block_optin: {architecture.shared_memory_per_core - 1024}
            shared_memory_per_block: 49152
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: 2048
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
