"""What the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from launcher.config.sources import built_in_conf

LAUNCHER = [sys.executable, "-m", "launcher"]
ONLY_TRAINING = ["eval.max_examples=0", "export=false", "checkpoint.keep_last=0"]


def measure(command, **options):
    """A whole command's seconds, and the peak bytes of its largest process."""
    started = time.perf_counter()
    peak = _peak_of(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
    return time.perf_counter() - started, peak


def logged(folder):
    """The lines of the one run under this folder."""
    (file,) = Path(folder).rglob("metrics.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()]


def arrivals(command, start=b"step ", **options):
    """The seconds after which each line of this kind was printed, and the peak bytes."""
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
    times = [time.perf_counter() - began for line in process.stdout if line.startswith(start)]
    return times, _peak_of(process)


def _peak_of(process):
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {process.args}")
    return usage.ru_maxrss * 1024


def spread(ratios):
    return f"{statistics.median(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"


def hydra_composing(points):
    """Seconds to compose and resolve each point once. A stock multirun does it twice."""
    started = time.perf_counter()
    with initialize_config_dir(str(built_in_conf()), version_base="1.3"):
        for overrides in points:
            OmegaConf.to_container(compose("config", overrides), resolve=True)
    return time.perf_counter() - started
