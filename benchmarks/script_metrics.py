"""What TensorBoard adds to the CPU time of a run whose script only reports metrics."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, sized, spread

SCRIPT = """
import os, sys
lines, names = map(int, sys.argv[1:])
values = ", ".join(f'"metric_{n}": 0.5' for n in range(names))
with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file:
    file.writelines(f'{{"step": {step}, {values}}}\\n' for step in range(lines))
"""


def cpu_seconds(folder, *words):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*LAUNCHER, *words], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


with tempfile.TemporaryDirectory() as scratch:
    Path(scratch, "report.py").write_text(SCRIPT)
    for lines, names in sized([(100_000, 2), (10_000, 30)], short=[(100, 2)]):
        run = "task=script", f"task.command={sys.executable} report.py {lines} {names}"
        ratios = [
            cpu_seconds(scratch, *run) / cpu_seconds(scratch, *run, "log.tensorboard=false")
            for _ in range(sized(3, short=1))
        ]
        print(f"{lines:,} lines of {names} metrics: {spread(ratios)} times the CPU time without")
