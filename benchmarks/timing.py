"""What the benchmarks share."""

import os
import statistics
import subprocess
import sys
import time

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from launcher.config.sources import built_in_conf

LAUNCHER = [sys.executable, "-m", "launcher"]


def measure(command, **options):
    """A whole command's seconds, and the peak bytes of its largest process."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def spread(ratios):
    return f"{statistics.median(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"


def hydra_composing(points):
    """Seconds to compose and resolve each point once. A stock multirun does it twice."""
    started = time.perf_counter()
    with initialize_config_dir(str(built_in_conf()), version_base="1.3"):
        for overrides in points:
            OmegaConf.to_container(compose("config", overrides), resolve=True)
    return time.perf_counter() - started
