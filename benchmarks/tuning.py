"""What `tune auto` gains on two tasks, and how importing and loading grow with the configs."""

import statistics
import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, logged, measure, spread

TASKS = {
    "bert_pretraining": ["batch.global_size=32"],
    "mrpc": ["task=mrpc", "batch.global_size=32"],
}
QUIET = ["train.steps=31", *ONLY_TRAINING]


def examples_per_second(words, folder):
    with tempfile.TemporaryDirectory() as outputs:
        measure([*LAUNCHER, *words, *QUIET, f"output_dir={outputs}"], cwd=folder)
        return statistics.median(line["examples_per_second"] for line in logged(outputs)[1:])


def gains(rounds=2):
    """From whole runs, and not from the tuner's own times."""
    for name, words in TASKS.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds, _ = measure([*LAUNCHER, "tune", "auto", *words], cwd=folder)
            sides = [*words, "tuning.golden=latest"], words
            rates = [[examples_per_second(side, folder) for side in sides] for _ in range(rounds)]
        ratios = [tuned / untuned for tuned, untuned in rates]
        print(f"{name}: tuned in {seconds:.0f} s, to {spread(ratios)} times the examples/s")


def seconds_to_import_and_load(configs):
    sizes = (f"-n {1 + n % 100} -c {1 + n // 100}" for n in range(configs))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lines").write_text("".join(f"MIOpenDriver conv {x} -F 1\n" for x in sizes))
        commands = "session", "import-configs -f lines -t all", "load-job --session_id 1 -t all"
        times = [measure([*LAUNCHER, "tune", *each.split()], cwd=folder)[0] for each in commands]
    return sum(times[1:])


def growth():
    small, large = map(seconds_to_import_and_load, (5_000, 50_000))
    print(f"50,000 configs: {large:.1f} s, {large / small:.1f} times as long as 5,000")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("gains", "growth"):
        {"gains": gains, "growth": growth}[part]()
