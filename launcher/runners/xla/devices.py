"""Setting JAX up for a plan, and finding the devices that the plan names."""

from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from launcher.errors import InputError
from launcher.plan.run_plan import Program

REPLICA = "replica"


def configure_jax(program: Program, cache_dir: Path) -> None:
    """Once per process, before any JAX operation."""
    # Naming one platform keeps JAX from falling back to the CPU, and from probing for a TPU.
    jax.config.update("jax_platforms", {"gpu": "cuda"}.get(program.platform, program.platform))
    if program.platform == "cpu":
        jax.config.update("jax_num_cpu_devices", program.devices_needed)
    jax.config.update("jax_compilation_cache_dir", str(cache_dir / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def make_mesh(program: Program) -> Mesh:
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"hardware={program.platform}: JAX finds no such device ({error}); install "
            "accel-launcher[cuda] on a machine that has one, or use hardware=cpu"
        ) from None
    if len(devices) < program.devices_needed:
        raise InputError(
            f"hardware={program.platform}: the plan needs {program.devices_needed} devices and "
            f"{len(devices)} were found; set hardware.devices_per_host={len(devices)}"
        )
    return Mesh(np.array(devices[: program.devices_needed]), (REPLICA,))
