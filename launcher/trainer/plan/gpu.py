"""NVIDIA's GPU models, as the compiler needs them described, and the memory that JAX may use."""

import math
import os
import re
from dataclasses import dataclass

from launcher.errors import InputError
from launcher.workers.allocation import FRACTION_VARIABLES, JAX_MEMORY_FRACTION

ALLOCATOR_VARIABLE = "XLA_PYTHON_CLIENT_ALLOCATOR"


@dataclass(frozen=True)
class Architecture:
    compute_capability: int
    fpus_per_core: int
    shared_memory_per_core: int


AMPERE = Architecture(8, 64, 164 * 1024)
HOPPER = Architecture(9, 128, 228 * 1024)
BLACKWELL = Architecture(10, 128, 228 * 1024)


@dataclass(frozen=True)
class GpuModel:
    """The SXM form of a card, with the specifications that its driver reports."""

    device_kind: str
    name_pattern: str  # found in the driver's name for any form of this card
    architecture: Architecture
    cores: int
    clock_ghz: float
    memory_bytes: int
    memory_gb_per_second: int
    l2_cache_mib: float
    peak_tflops: float  # dense, in bfloat16

    def usable_bytes(self) -> int:
        """What JAX's allocator would take of the card, under this process's variables."""
        return int(self.memory_bytes * memory_fraction())


MODELS = {
    "a100_40": GpuModel(
        "NVIDIA A100-SXM4-40GB", "A100.*40GB", AMPERE, 108, 1.41, 42_298_834_944, 1555, 40, 312
    ),
    "a100_80": GpuModel(
        "NVIDIA A100-SXM4-80GB", "A100.*80GB", AMPERE, 108, 1.41, 85_100_068_864, 2039, 40, 312
    ),
    "h100": GpuModel(
        "NVIDIA H100 80GB HBM3", "H100", HOPPER, 132, 1.98, 84_942_979_072, 3352, 50, 989
    ),
    "h200": GpuModel("NVIDIA H200", "H200", HOPPER, 132, 1.98, 151_397_597_184, 4800, 50, 989),
    "b200": GpuModel(
        "NVIDIA B200", "B200", BLACKWELL, 148, 1.965, 191_514_411_008, 7672, 126.5, 2250
    ),
}

# The forms whose peak is not their model's. They are tried first.
OTHER_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "GB200": 2500}


def peak_tflops(device_kind: str) -> float | None:
    """The dense bfloat16 peak of the GPU that a driver names so, if it is known."""
    peaks = OTHER_PEAK_TFLOPS | {model.name_pattern: model.peak_tflops for model in MODELS.values()}
    return next((peak for name, peak in peaks.items() if re.search(name, device_kind)), None)


def memory_fraction() -> float:
    """The share of a GPU's memory that JAX may use."""
    given = {name: os.environ[name] for name in FRACTION_VARIABLES if os.environ.get(name)}
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)}: JAX refuses both together; unset the second")
    fraction = JAX_MEMORY_FRACTION
    for name, text in given.items():
        try:
            fraction = float(text)
        except ValueError:
            fraction = math.nan
        if not 0 < fraction < math.inf:
            raise InputError(f"{name}={text}: should be a share of the GPU's memory, such as 0.9")
    # The platform allocator has no pool to limit.
    is_pooled = os.environ.get(ALLOCATOR_VARIABLE, "").lower() != "platform"
    return min(fraction, 1) if is_pooled else 1
