"""The default run with and without `debug=health`, over 300 steps that hold three of its looks."""

import tempfile

from timing import LAUNCHER, ONLY_TRAINING, in_turns, spread

ratios = []
for _ in range(4):
    with tempfile.TemporaryDirectory() as folder:
        commands = [[*LAUNCHER, f"debug={x}", *ONLY_TRAINING] for x in ("off", "health")]
        without, with_it = in_turns(commands, 2, 32, cwd=folder)
    ratios.append(without / with_it)
print(f"debug=health keeps {spread(ratios)} of the throughput")
