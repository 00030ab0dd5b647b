"""16 rates for 50 steps of tiny BERT. Each side starts with empty caches, and may use JAX's.

rate_sweep.py PEER_PYTHON
"""

import os
import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, SPIRALS, measure, sized

RATES = ",".join(f"{n}e-4" for n in range(1, sized(17, short=3)))
STEPS = sized(50, short=2)
CORES = len(os.sched_getaffinity(0))

peer = [
    sys.argv[1],
    str(Path(__file__).parent.absolute() / "peer" / "train.py"),
    "-m",
    f"lr={RATES}",
    f"steps={STEPS}",
    *sized([], short=["+model.num_layers=1", "+model.hidden_size=16"]),
]
ours = [*LAUNCHER, "-m", f"schedule.learning_rate={RATES}", f"train.steps={STEPS}"]
ours += sized([], short=[*SPIRALS, *ONLY_TRAINING])
commands = {
    "Hydra, basic": peer,
    "Hydra, joblib": [*peer, "hydra/launcher=joblib", f"hydra.launcher.n_jobs={CORES}"],
    "launcher": ours,
}

seconds = {}
for name in sized(commands, short=["Hydra, basic", "launcher"]):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        seconds[name], _ = measure(
            [*commands[name], f"cache_dir={folder}/cache"], cwd=folder, env=environment
        )
best_peer = min(taken for name, taken in seconds.items() if name.startswith("Hydra"))
for name, taken in seconds.items():
    print(f"{name}: {taken:.1f} s, {best_peer / taken:.2f} times as fast as Hydra's better one")
