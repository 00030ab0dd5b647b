"""The Flax example's rate beside a hand-written loop's, and the memory of ten times the stream."""

import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, in_turns, measure, sized, spread

HERE = Path(__file__).parent.absolute()


def example(folder, task):
    return [*LAUNCHER, "--config-dir", HERE.parent / "examples" / folder / "conf", f"task={task}"]


def rate(folder, size):
    ours = [*example("flax_classifier", "classifier"), f"task.size={size}", "train.steps=1000"]
    by_hand = [sys.executable, HERE / "peer" / "flax_loop.py", str(size)]
    ratios = []
    for number in range(sized(5, short=1)):
        commands = [[*ours, *ONLY_TRAINING[:2], f"name=rate-{size}-{number}"], by_hand]
        # A line is ten steps.
        seconds = in_turns(commands, 2, sized(62, short=3), cwd=folder)
        ratios.append(seconds[1] / seconds[0])
    print(f"images of {size} x {size}: {spread(ratios)} of a hand-written loop's rate")


def memory(folder):
    """The run ends with its stream. The first only fills the cache of compiled programs."""
    command = [*example("contrastive", "contrastive"), "train.steps=100000", "export=false"]
    lengths = sized((640, 64_000, 640_000), short=(640,))
    peaks = [measure([*command, f"task.pairs={n}"], cwd=folder)[1] for n in lengths]
    print(f"ten times the stream: {peaks[-1] / peaks[-2:][0]:.3g} times the memory")


with tempfile.TemporaryDirectory() as scratch:
    for side in sized((16, 32), short=(4,)):
        rate(scratch, side)
    memory(scratch)
