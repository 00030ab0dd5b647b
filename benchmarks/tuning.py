"""What `tune auto` gains on two tasks, and how importing and loading grow with the configs."""

import functools
import statistics
import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, SPIRALS, logged, measure, sized, spread

TASKS = {
    "bert_pretraining": ["batch.global_size=32"],
    "mrpc": ["task=mrpc", "batch.global_size=32"],
}
# A placement that has to stay leaves the tuner few layouts to compile.
FEW_LAYOUTS = ["batch.global_size=1", "hardware.assignment=[[[0,0]]]", *SPIRALS]
QUIET = ["train.steps=31", *ONLY_TRAINING]


def examples_per_second(words, folder):
    with tempfile.TemporaryDirectory() as outputs:
        measure([*LAUNCHER, *words, *QUIET, f"output_dir={outputs}"], cwd=folder)
        return statistics.median(line["examples_per_second"] for line in logged(outputs)[1:])


def gains():
    """From whole runs, and not from the tuner's own times."""
    for name, words in sized(TASKS, short={"spirals": FEW_LAYOUTS}).items():
        with tempfile.TemporaryDirectory() as folder:
            seconds, _ = measure([*LAUNCHER, "tune", "auto", *words], cwd=folder)
            sides = [*words, "tuning.golden=latest"], words
            rounds = range(sized(2, short=1))
            rates = [[examples_per_second(side, folder) for side in sides] for _ in rounds]
        ratios = [tuned / untuned for tuned, untuned in rates]
        print(f"{name}: tuned in {seconds:.0f} s, to {spread(ratios)} times the examples/s")


@functools.cache
def seconds_to_import_and_load(configs):
    sizes = (f"-n {1 + n % 100} -c {1 + n // 100}" for n in range(configs))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lines").write_text("".join(f"MIOpenDriver conv {x} -F 1\n" for x in sizes))
        commands = "session", "import-configs -f lines -t all", "load-job --session_id 1 -t all"
        times = [measure([*LAUNCHER, "tune", *each.split()], cwd=folder)[0] for each in commands]
    return sum(times[1:])


def growth():
    few, many = sized((5_000, 50_000), short=(5, 5))
    small, large = map(seconds_to_import_and_load, (few, many))
    print(f"{many:,} configs: {large:.1f} s, {large / small:.1f} times as long as {few:,}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("gains", "growth"):
        {"gains": gains, "growth": growth}[part]()
