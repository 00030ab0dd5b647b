"""How time and peak memory grow with ten times the data, the steps and the points."""

import random
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, arrivals, measure

SPIRALS = ["--config-dir", str(Path(__file__).parents[1].absolute() / "examples/spirals/conf")]
SPIRALS += ["task=spirals"]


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


def data(folder, documents):
    """The seconds of preparing, and the peak of a run that finds that done."""
    write_corpus(file := Path(folder, f"{documents}.txt"), documents)
    command = [*LAUNCHER, f"task.train_files={file}", "train.steps=20", "cache_dir=cache"]
    (cold, _), (warm, peak) = (arrivals([*command, *ONLY_TRAINING], cwd=folder) for _ in range(2))
    return cold[0] - warm[0], peak


with tempfile.TemporaryDirectory() as folder:
    data(folder, 200)  # which compiles
    small, large = data(folder, 2_000), data(folder, 20_000)
    print(
        f"40 MB of text against 4: {large[0] / small[0]:.1f} times the preparation, "
        f"{large[1] / small[1]:.2f} times the memory"
    )
    cases = {
        "10,000 steps against 1,000": [[f"train.steps={n}"] for n in (1, 1_000, 10_000)],
        "200 points against 20": [
            ["-m", f"seed=range({n})", "train.steps=5"] for n in (1, 20, 200)
        ],
    }
    for name, commands in cases.items():
        _, few, many = (measure([*LAUNCHER, *SPIRALS, *x], cwd=folder)[1] for x in commands)
        print(f"{name}: {many / few:.2f} times the memory")
