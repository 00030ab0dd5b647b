"""Checking 1,000 points of the Lightning example, against its Hydra merely composing them.

Both sides first import the app, which is timed by itself too. The argument is a Python that has
Lightning and the launcher.
"""

import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

from timing import sized

APP = Path(__file__).parents[1].absolute() / "examples" / "lightning"
AXES = {
    "model": ["small", "big"],
    "optimizer": sized(["adam", "sgd"], short=["sgd"]),
    "model.optimizer.lr": [f"{n + 1}e-3" for n in range(sized(10, short=2))],
    "seed": [str(n) for n in range(sized(25, short=1))],
}
# The launcher leaves the keys that lead to a run's folder for the run to resolve.
WITH_HYDRA = """
import json, sys, hydra, train
from omegaconf import OmegaConf
with hydra.initialize_config_dir(sys.argv[1], version_base="1.3"):
    for overrides in json.load(sys.stdin):
        print(json.dumps(OmegaConf.to_container(hydra.compose("train", overrides))))
"""


def timed(*command, text=None):
    started = time.perf_counter()
    done = subprocess.run(command, cwd=APP, input=text, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, [json.loads(line) for line in done.stdout.splitlines()]


python = str(Path(sys.argv[1]).absolute())
points = [*itertools.product(*([f"{key}={x}" for x in values] for key, values in AXES.items()))]
theirs, expected = timed(python, "-c", WITH_HYDRA, APP / "conf", text=json.dumps(points))
sweep = [f"{key}={','.join(values)}" for key, values in AXES.items()]
ours, plans = timed(
    python, "-m", "launcher", "plan", "--json", "-m", "--", python, "train.py", *sweep
)
if [plan["config"]["task"]["app_config"] for plan in plans] != expected:
    sys.exit("the configs differ from Hydra's")
imports, _ = timed(python, "-c", "import os, train; os._exit(0)")
print(f"importing the app: {imports:.1f} s; Hydra, {len(points):,} points: {theirs:.1f} s")
print(
    f"launcher: {ours:.1f} s, {theirs / ours:.1f} times as fast, or "
    f"{(theirs - imports) / (ours - imports):.1f} without the imports, with identical configs"
)
