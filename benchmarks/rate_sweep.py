"""16 rates for 50 steps of tiny BERT. Each side starts with empty caches, and may use JAX's."""

import os
import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, measure

RATES = ",".join(f"{n}e-4" for n in range(1, 17))
CORES = len(os.sched_getaffinity(0))

peer = [
    sys.argv[1],
    str(Path(__file__).parent.absolute() / "peer" / "train.py"),
    "-m",
    f"lr={RATES}",
]
ours = [*LAUNCHER, "-m", f"schedule.learning_rate={RATES}", "train.steps=50"]
commands = {
    "Hydra, basic": peer,
    "Hydra, joblib": [*peer, "hydra/launcher=joblib", f"hydra.launcher.n_jobs={CORES}"],
    "launcher, 1 worker": ours,
    f"launcher, {CORES} workers": [*ours, f"cluster.workers={CORES}"],
}

seconds = {}
for name, command in commands.items():
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        seconds[name], _ = measure(
            [*command, f"cache_dir={folder}/cache"], cwd=folder, env=environment
        )
best_peer = min(seconds["Hydra, basic"], seconds["Hydra, joblib"])
for name, taken in seconds.items():
    print(f"{name}: {taken:.1f} s, {best_peer / taken:.2f} times as fast as Hydra's better one")
