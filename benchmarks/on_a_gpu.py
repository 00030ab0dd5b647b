"""All that needs a GPU, in one command: every task, `plan --compile` beside the true peak, and
BERT-base beside compiled PyTorch.

on_a_gpu.py PEER_PYTHON TRAIN.json

With --short, a CPU stands in for the GPU, and PyTorch is left to squad_speed.py.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import (
    IS_SHORT,
    LAUNCHER,
    ONLY_TRAINING,
    SMALL_TASK,
    initialized_workload,
    logged,
    measure,
    sized,
)

TASKS = sized(("bert_pretraining", "squad", "mrpc", "fastspeech2"), short=("mrpc",))
SIMULATED = sized([], short=["hardware.simulate=true", *ONLY_TRAINING, *SMALL_TASK])


def true_peak(*words):
    """Of a few steps in this process, by the device's own allocator."""
    import jax

    workload = initialized_workload(words)
    for _, batch in workload.batches(range(n, n + 1) for n in range(3)):
        jax.block_until_ready(workload.runner.advance(batch, [1e-4], [1]))
    if workload.plan.config.hardware.simulate:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    else:
        print(jax.local_devices()[0].memory_stats()["peak_bytes_in_use"])


def main(peer_python, train_file):
    for task in TASKS:
        words = f"task={task}", "task.data=generated", "hardware=gpu", "train.steps=51", *SIMULATED
        with tempfile.TemporaryDirectory() as folder:
            measure([*LAUNCHER, *words, f"output_dir={folder}"])
            speed = logged(folder)[-1]["examples_per_second"]
        with tempfile.TemporaryDirectory() as folder:
            measure([*LAUNCHER, *words, "hardware.deterministic=false", f"output_dir={folder}"])
            gain = logged(folder)[-1]["examples_per_second"] / speed
        print(f"{task}: hardware.deterministic=false is {gain:.2f} times as fast")
        plan = subprocess.check_output([*LAUNCHER, "plan", "--compile", "--json", *words])
        peak = int(subprocess.check_output([sys.executable, __file__, "--peak", *words]))
        ratio = json.loads(plan)["peak_memory_bytes"] / peak
        print(f"{task}: {speed:,.0f} examples/s; plan --compile says {ratio:.2f} of the true peak")
    if not IS_SHORT:
        script = Path(__file__).with_name("squad_speed.py")
        subprocess.run([sys.executable, script, peer_python, train_file, "--gpu"], check=True)


if sys.argv[1] == "--peak":
    true_peak(*sys.argv[2:])
else:
    main(*sys.argv[1:])
