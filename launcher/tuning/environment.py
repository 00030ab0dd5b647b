"""The machine and the versions that a measurement holds for."""

import dataclasses
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from launcher.distribution import own_version

# What changes the programs that JAX makes.
VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_DEFAULT_MATMUL_PRECISION", "JAX_ENABLE_X64")


@dataclass(frozen=True)
class Environment:
    platform: str
    arch: str  # the kind of device
    num_cu: int  # how many there are, or a CPU's cores
    cpu_threads: int
    versions: Mapping[str, str]
    variables: Mapping[str, str]

    def differences_from(self, other: "Environment") -> Iterator[str]:
        for field in dataclasses.fields(self):
            if (own := getattr(self, field.name)) != (theirs := getattr(other, field.name)):
                yield f"{field.name} is {own}, not {theirs}"


def here(kind: str = "cpu", device: str = "", count: int = 0, driver: str = "") -> Environment:
    """This host's environment. For an accelerator, the caller passes what JAX says of it."""
    cores = len(os.sched_getaffinity(0))
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    versions |= {"launcher": own_version(), "driver": driver}
    versions["python"] = platform.python_version()
    variables = {name: os.environ[name] for name in VARIABLES if os.environ.get(name)}
    arch = re.sub(r"\W+", "-", (device or _processor()).lower()).strip("-")
    return Environment(kind, arch, count or cores, cores, versions, variables)


def _processor() -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()
