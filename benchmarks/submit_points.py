"""Submitting 1,000 points to a real Slurm on loopback, against Hydra merely composing them."""

import itertools
import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, hydra_composing, measure

sys.path.append(str(Path(__file__).absolute().parents[1]))
from tests.clusters.servers import run, slurm_cluster

AXES = {
    "optimizer": ["adamw", "sgd"],
    "schedule": ["cosine", "constant"],
    "schedule.learning_rate": [f"{n}e-4" for n in range(1, 11)],
    "seed": list(map(str, range(25))),
}
sweep = [f"{key}={','.join(values)}" for key, values in AXES.items()]
lines = ([f"{key}={value}" for value in values] for key, values in AXES.items())
hydra = hydra_composing(map(list, itertools.product(*lines)))
print(f"Hydra composes them: {hydra:.1f} s")

with slurm_cluster(max_array_size=1001), tempfile.TemporaryDirectory() as folder:
    run("scontrol", "update", "PartitionName=debug", "State=DOWN")
    command = [
        *LAUNCHER,
        "-m",
        *sweep,
        "cluster=slurm",
        "cluster.demo_data=true",
        "cache_dir=cache",
    ]
    for number, cache in enumerate(["empty", "filled"], 1):
        seconds, _ = measure([*command, f"name={cache}"], cwd=folder)
        assert len(run("squeue", "--array", "--noheader").splitlines()) == 1000 * number
        print(f"submitted with the cache {cache}: {seconds:.1f} s, {seconds / hydra:.3f} of that")
    seconds, _ = measure([*LAUNCHER, "status", "outputs/filled"], cwd=folder)
    print(f"status: {seconds:.1f} s")
