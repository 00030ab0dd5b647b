"""32 short PyTorch points under the launcher, against Hydra's basic and joblib launchers.

The argument is a Python that has PyTorch, the launcher and hydra-joblib-launcher.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from timing import measure, sized, spread

ROUNDS, SEEDS = sized((5, 8), short=(1, 2))
python = str(Path(sys.argv[1]).absolute())
app = [python, "short_torch.py", "-m", f"lr={sized('0.001,0.003,0.01,0.03', short=0.01)}"]
app.append(f"seed=range({SEEDS})")
HYDRAS = {
    "basic": app,
    "joblib, 2 jobs": [*app, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
}
OURS = {
    "launcher, 1 worker": [python, "-m", "launcher", "--", *app],
    "plugin, 2 workers": [*app, "hydra/launcher=accel", "hydra.launcher.workers=2"],
    "launcher, 2 workers": [python, "-m", "launcher", "cluster.workers=2", "--", *app],
}
if ROUNDS == 1:
    HYDRAS, OURS = dict([*HYDRAS.items()][:1]), dict([*OURS.items()][-1:])

seconds = {name: [] for name in HYDRAS | OURS}
for _ in range(ROUNDS):
    for name, command in (HYDRAS | OURS).items():
        with tempfile.TemporaryDirectory() as folder:
            for file in Path(__file__).parent.glob("peer/short_torch.*"):
                shutil.copy(file, folder)
            seconds[name].append(measure(command, cwd=folder)[0])

better = seconds[min(HYDRAS, key=lambda name: statistics.median(seconds[name]))]
for name, times in seconds.items():
    ratios = [theirs / ours for theirs, ours in zip(better, times, strict=True)]
    print(f"{name}: {statistics.median(times):.1f} s, {spread(ratios)} times as fast")
