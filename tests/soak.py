"""Kills sweeps at random moments and repeats their command. Each has to end as an unbroken one.

Then it kills single ranks of a sharded run while they save, a fifth as often.

python -m tests.soak [KILLS] [SEED]
"""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time

import psutil

from tests.helpers import (
    LINE,
    OWN_CONF,
    STACK,
    assert_same_bits,
    launcher,
    lines,
    only_run,
    runs_of,
    saved_arrays,
    started,
    wait_for,
)

SWEEP = (*LINE, "-m", "seed=0,1", "train.steps=60", "eval.every_steps=20", "log.every_steps=3")
SWEEP += ("checkpoint.every_steps=10", "task.pause_seconds=0.002", "debug.hook.save_interval=7")
OF_THE_CLOCK = ("examples_per_second", "input_wait_share", "tflops_per_second", "seconds")


def outcome(name):
    def timeless(record):
        return {key: value for key, value in record.items() if key not in OF_THE_CLOCK}

    results = launcher("results", f"outputs/{name}", "--json").stdout.splitlines()
    return [timeless(json.loads(line)["metrics"]) for line in results], [
        {
            "weights": {key: array.tobytes() for key, array in saved_arrays(run).items()},
            "metrics": [*map(timeless, lines(run))],
            "model": run.model_file.read_bytes(),
            "tensors": (run.tensors / "index.jsonl").read_text(),
        }
        for run in runs_of(name)
    ]


def soak(kills, seed):
    """Returns how many sweeps the kills were spread over."""
    launcher(*SWEEP, "name=compiling", "train.steps=1")
    began = time.monotonic()
    launcher(*SWEEP, "name=unbroken")
    seconds, expected, rng = time.monotonic() - began, outcome("unbroken"), random.Random(seed)
    for number in itertools.count(1):
        status = None
        while status is None:
            with started(*SWEEP, f"name={number}") as process:  # leaving it sends SIGKILL
                # The first seconds only import, so later moments are likelier.
                moment = rng.triangular(0, seconds, 0.7 * seconds) if kills else None
                with contextlib.suppress(subprocess.TimeoutExpired):
                    printed, status = process.communicate(timeout=moment)[0], process.returncode
            kills -= status is None
        assert status == 0, printed
        assert outcome(str(number)) == expected, f"outputs/{number} differs"
        if not kills:
            return number


def soak_ranks(kills, seed):
    """Each kill hits a random rank, soon after a save has begun in the lease's scratch folder."""
    words = ("--config-dir", OWN_CONF, *STACK, "cluster=mpi", "hardware.hosts=2", "export=false")
    words += ("execution_mode=fsdp", "checkpoint.every_steps=1", f"train.steps={10 * kills}")
    launcher(*words, "name=ranks-unbroken")
    rng = random.Random(seed)
    for _ in range(kills):
        with started(*words, "name=ranks") as process:
            run = only_run("ranks")
            before = run.saved_steps()
            wait_for(lambda run=run, before=before: run.saved_steps() != before)
            wait_for(lambda run=run: any(run.path.glob(".lease/*/*/state")), pause=0.001)
            time.sleep(rng.uniform(0, 0.05))
            family = psutil.Process(process.pid).children(recursive=True)
            ranks = [x for x in family if "PMI_RANK" in x.environ() and "-I" not in x.cmdline()]
            rng.choice(ranks).kill()
            assert process.wait() == 1
        for steps in run.saved_steps():
            saved_arrays(run, steps)  # which checks every piece
    launcher(*words, "name=ranks")
    assert_same_bits(saved_arrays(run), saved_arrays(only_run("ranks-unbroken")))


if __name__ == "__main__":
    kills, seed = map(int, [*sys.argv[1:], *["100", "0"][len(sys.argv) - 1 :]])
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.chdir(folder := tempfile.mkdtemp())
    print(f"working in {folder}", flush=True)
    print(f"{kills} kills, in {soak(kills, seed)} sweeps: all equal the unbroken one")
    soak_ranks(count := max(kills // 5, 1), seed)
    print(f"{count} kills of a rank in a save: the weights equal the unbroken run's")
