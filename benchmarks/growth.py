"""How time and peak memory grow with ten times the data, the steps and the points."""

import functools
import random
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, SMALL_MODEL, SPIRALS, arrivals, measure, sized


def write_corpus(file, documents):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 8))) for _ in range(5000)]
    with file.open("w") as text:
        for _ in range(documents):
            print(
                *(" ".join(rng.choices(words, k=15)) + "." for _ in range(20)),
                "",
                sep="\n",
                file=text,
            )


@functools.cache
def data(folder, documents):
    """The seconds of preparing, and the peak of a run that finds that done."""
    write_corpus(file := Path(folder, f"{documents}.txt"), documents)
    command = [*LAUNCHER, f"task.train_files={file}", "train.steps=20", "cache_dir=cache"]
    command += SMALL_MODEL
    (cold, _), (warm, peak) = (arrivals([*command, *ONLY_TRAINING], cwd=folder) for _ in range(2))
    return cold[0] - warm[0], peak


@functools.cache
def memory(folder, *words):
    return measure([*LAUNCHER, *SPIRALS, *words], cwd=folder)[1]


# Of three sizes, the first only fills the cache of compiled programs.
DOCUMENTS = sized((200, 2_000, 20_000), short=(20, 20))  # of 2 kB each
STEPS = sized((1, 1_000, 10_000), short=(1, 1))
POINTS = sized((1, 20, 200), short=(1, 1))

with tempfile.TemporaryDirectory() as folder:
    *_, small, large = (data(folder, n) for n in DOCUMENTS)
    print(
        f"{DOCUMENTS[-1] / 500:g} MB of text against {DOCUMENTS[-2] / 500:g}: "
        f"{large[0] / small[0]:.1f} times the preparation, "
        f"{large[1] / small[1]:.2f} times the memory"
    )
    *_, few, many = (memory(folder, f"train.steps={n}") for n in STEPS)
    print(f"{STEPS[-1]:,} steps against {STEPS[-2]:,}: {many / few:.2f} times the memory")
    *_, few, many = (memory(folder, "-m", f"seed=range({n})", "train.steps=5") for n in POINTS)
    print(f"{POINTS[-1]} points against {POINTS[-2]}: {many / few:.2f} times the memory")
