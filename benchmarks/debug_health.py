"""The default run with and without `debug=health`: from the end of step 1 to that of the last."""

import statistics
import subprocess
import sys
import tempfile
import time

from timing import LAUNCHER

STEPS, ROUNDS = 302, int(sys.argv[1]) if sys.argv[1:] else 5


def seconds(option, folder):
    words = [f"debug={option}", f"train.steps={STEPS}", "eval.max_examples=0", "log.every_steps=1"]
    command = [*LAUNCHER, *words, "export=false", "checkpoint.keep_last=0", f"output_dir={folder}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        times = [time.perf_counter() for line in run.stdout if line.startswith(b"step ")]
    assert run.returncode == 0 and len(times) == STEPS
    return times[-1] - times[1]


with tempfile.TemporaryDirectory() as folder:
    ratios = [seconds("off", folder) / seconds("health", folder) for _ in range(ROUNDS)]
print(
    f"debug=health keeps {statistics.median(ratios):.1%} of the throughput "
    f"({min(ratios):.1%} to {max(ratios):.1%})"
)
