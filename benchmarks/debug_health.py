"""The default run with and without `debug=health`, over 200 steps that hold two of its looks."""

import tempfile

from timing import LAUNCHER, ONLY_TRAINING, arrivals, spread

ROUNDS = 4


def seconds(option, folder):
    words = f"debug={option}", "train.steps=203", "log.every_steps=1", f"output_dir={folder}"
    times, _ = arrivals([*LAUNCHER, *words, *ONLY_TRAINING])
    return times[202] - times[2]


with tempfile.TemporaryDirectory() as folder:
    ratios = [seconds("off", folder) / seconds("health", folder) for _ in range(ROUNDS)]
print(f"debug=health keeps {spread(ratios)} of the throughput")
