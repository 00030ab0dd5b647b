"""What the launcher adds to the default run: at its start, and in its loop."""

import itertools
import sys
import tempfile
from pathlib import Path

from timing import (
    IS_SHORT,
    LAUNCHER,
    ONLY_TRAINING,
    QUICK_TASK,
    SMALL_TASK,
    arrivals,
    in_turns,
    initialized_workload,
    logged,
    measure,
    sized,
    spread,
)

EMPTY_HYDRA = "import hydra; hydra.main(version_base=None)(lambda config: None)()"


def starts(folder):
    Path(folder, "empty.py").write_text(EMPTY_HYDRA)
    commands = [sys.executable, "empty.py"], [*LAUNCHER, "plan"], [*LAUNCHER, "--help"]
    rounds = [
        [measure(each, cwd=folder)[0] for each in commands] for _ in range(sized(25, short=1))
    ]
    for name, n in (("plan", 1), ("--help", 2)):
        print(f"{name}: {spread([x[n] / x[0] for x in rounds])} times an empty Hydra program")


def first_steps(folder):
    ratios = []
    for n in range(sized(3, short=1)):
        command = [*LAUNCHER, "train.steps=1", f"cache_dir=cache{n}", *ONLY_TRAINING, *QUICK_TASK]
        cold, warm = (arrivals(command, cwd=folder)[0][0] for _ in range(2))
        ratios.append(warm / cold)
    print(f"first step: {warm:.1f} s with a warm cache, {spread(ratios)} of the cold time")


def loops(name, words, rounds):
    ratios, waits = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            whole = [*LAUNCHER, *words, "checkpoint.every_steps=250", *ONLY_TRAINING[:2]]
            bare = [sys.executable, Path(__file__).absolute(), "bare", *words]
            # A line is ten steps: from step 20 to step 320.
            whole_seconds, bare_seconds = in_turns([whole, bare], 2, sized(32, short=3), cwd=folder)
            waits.append(100 * logged(folder)[-1]["input_wait_share"])
        ratios.append(bare_seconds / whole_seconds)
    print(f"{name}: {spread(ratios)} of the bare step's rate, waiting {spread(waits)}%")


def bare_steps(words):
    """The same compiled step, on one batch that stays on the device."""
    from launcher.workers.allocator import keep_freed_memory

    keep_freed_memory()
    import jax

    workload = initialized_workload(words)
    batch = workload.feeder.deliver(workload.build(range(1)))
    batch = jax.device_put(batch, workload.traced.by_blocks)
    running = None
    for step in itertools.count(-1):
        running, before = workload.runner.advance(batch, [1e-3], [1]), running
        jax.block_until_ready(before)
        if step % 10 == 0:
            print("step", step, flush=True)


if sys.argv[1:2] == ["bare"]:
    bare_steps(sys.argv[2:])
else:
    with tempfile.TemporaryDirectory() as scratch:
        starts(scratch)
        first_steps(scratch)
    loops("the default model", SMALL_TASK, rounds=sized(3, short=1))
    if not IS_SHORT:
        larger = ["task.model.num_layers=4", "task.model.hidden_size=256"]
        loops("4 layers of 256", larger, rounds=2)
