"""The default run with and without `debug=health`, over 300 steps, of which it inspects three."""

import tempfile

from timing import LAUNCHER, ONLY_TRAINING, QUICK_TASK, in_turns, sized, spread

ratios = []
for _ in range(sized(4, short=1)):
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            [*LAUNCHER, f"debug={x}", *ONLY_TRAINING, *QUICK_TASK] for x in ("off", "health")
        ]
        without, with_it = in_turns(commands, 2, sized(32, short=3), cwd=folder)
    ratios.append(without / with_it)
print(f"debug=health keeps {spread(ratios)} of the throughput")
