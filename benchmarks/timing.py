"""What the benchmarks share: timing commands, and the `--short` flag."""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from launcher.config.sources import built_in_conf, register_search_path

LAUNCHER = [sys.executable, "-m", "launcher"]
ONLY_TRAINING = ["eval.max_examples=0", "export=false", "checkpoint.keep_last=0"]

# Every benchmark takes this flag. It then only shows that it still runs; its figures mean nothing.
IS_SHORT = "--short" in sys.argv
sys.argv = [word for word in sys.argv if word != "--short"]


def sized(full, *, short):
    return short if IS_SHORT else full


SPIRALS = ["--config-dir", str(Path(__file__).parents[1].absolute() / "examples/spirals/conf")]
SPIRALS += ["task=spirals"]

# Overrides for the short form. They shrink a BERT task, or put the example in its place.
QUICK_TASK = sized([], short=SPIRALS)
SMALL_MODEL = sized([], short=["task.model={num_layers:1,hidden_size:16,num_heads:2}"])
SMALL_DATA = ["task.data=generated", "task.sequence_length=16", "task.model.vocab_size=64"]
SMALL_TASK = sized([], short=[*SMALL_MODEL, *SMALL_DATA])


def measure(command, **options):
    """A whole command's seconds, and the peak bytes of its largest process."""
    started = time.perf_counter()
    peak = _peak_of(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
    return time.perf_counter() - started, peak


def logged(folder):
    """The lines of the one run under this folder."""
    (file,) = Path(folder).rglob("metrics.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()]


def arrivals(command, most=None, **options):
    """The seconds after which each line about a step was printed, and the peak bytes.

    After `most` of them, the run is told to stop.
    """
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
    times = []
    for line in process.stdout:
        if line.startswith(b"step ") and len(times) != most:
            times.append(time.perf_counter() - began)
            if len(times) == most:
                process.terminate()
    return times, _peak_of(process, is_stopped=len(times) == most)


def matrix_rate():
    """The FLOP/s of JAX's float32 product of two 2,048-square matrices, on all cores."""
    code = (
        "import jax, timeit; x = jax.numpy.ones((2048, 2048)); f = jax.jit(lambda x: x @ x); "
        "print(min(timeit.repeat(lambda: f(x).block_until_ready(), number=1, repeat=20)))"
    )
    return 2 * 2048**3 / float(subprocess.check_output([sys.executable, "-c", code]))


def in_turns(commands, first, last, **options):
    """Each command's seconds from its `first` line about a step to its `last`, counted from 0.

    Only one runs at a time, until its next line. A shared machine's speed drifts by a tenth within
    seconds, and so it drifts for all of them alike.
    """

    def take_turn(process):
        os.killpg(process.pid, signal.SIGCONT)
        began = time.perf_counter()
        next(line for line in process.stdout if line.startswith(b"step "))
        seconds = time.perf_counter() - began
        os.killpg(process.pid, signal.SIGSTOP)
        return seconds

    processes = []
    try:
        for command in commands:
            pipe = {"stdout": subprocess.PIPE, "start_new_session": True}
            processes.append(subprocess.Popen(command, **pipe, **options))
            for _ in range(first + 1):
                take_turn(processes[-1])
        turns = [[take_turn(each) for each in processes] for _ in range(last - first)]
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return [sum(seconds) for seconds in zip(*turns, strict=True)]


def _peak_of(process, is_stopped=False):
    _, status, usage = os.wait4(process.pid, 0)
    if status and not is_stopped:
        sys.exit(f"failed: {process.args}")
    return usage.ru_maxrss * 1024


def spread(ratios):
    return f"{statistics.median(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"


def grid(points):
    """The values of each key in a sweep of this many points."""
    rates = min(10, points // 4)
    return {
        "optimizer": ["adamw", "sgd"],
        "schedule": ["cosine", "constant"],
        "schedule.learning_rate": [f"{n + 1}e-4" for n in range(rates)],
        "seed": list(map(str, range(points // (4 * rates)))),
    }


def sweep_of(axes):
    return ["-m", *(f"{key}={','.join(values)}" for key, values in axes.items())]


def hydra_composing(axes):
    """Seconds to compose and resolve each point once. A stock multirun does it twice."""
    register_search_path()
    lines = ([f"{key}={value}" for value in values] for key, values in axes.items())
    started = time.perf_counter()
    with initialize_config_dir(str(built_in_conf()), version_base="1.3"):
        for overrides in itertools.product(*lines):
            OmegaConf.to_container(compose("config", list(overrides)), resolve=True)
    return time.perf_counter() - started


def initialized_workload(words):
    """The trainer's data and step for these overrides, in this process and without the loop."""
    from launcher.experiment.origin import Origin
    from launcher.launch.points import Planner
    from launcher.trainer.runners.xla.devices import configure_jax
    from launcher.trainer.workload import Workloads
    from launcher.workers.process_group import ProcessGroup

    plan = Planner(Origin(str(Path.cwd()))).plan(words)
    configure_jax(plan.layout.machine, Path(plan.config.cache_dir), ProcessGroup(), False)
    workload = Workloads(ProcessGroup()).load(plan)
    workload.initialize()
    return workload
