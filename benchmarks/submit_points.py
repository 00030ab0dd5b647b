"""Submitting 1,000 points to a real Slurm on loopback, against Hydra merely composing them."""

import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, SMALL_TASK, grid, hydra_composing, measure, sized, sweep_of

sys.path.append(str(Path(__file__).absolute().parents[1]))
from tests.clusters.servers import run, slurm_cluster

POINTS = sized(1_000, short=4)

hydra = hydra_composing(grid(POINTS))
print(f"Hydra composes them: {hydra:.1f} s")

with slurm_cluster(max_array_size=1001), tempfile.TemporaryDirectory() as folder:
    run("scontrol", "update", "PartitionName=debug", "State=DOWN")
    command = [*LAUNCHER, *sweep_of(grid(POINTS)), *SMALL_TASK, "cache_dir=cache"]
    command += ["cluster=slurm", "cluster.demo_data=true"]
    for number, cache in enumerate(sized(["empty", "filled"], short=["empty"]), 1):
        seconds, _ = measure([*command, f"name={cache}"], cwd=folder)
        assert len(run("squeue", "--array", "--noheader").splitlines()) == POINTS * number
        print(f"submitted with the cache {cache}: {seconds:.1f} s, {seconds / hydra:.3f} of that")
    seconds, _ = measure([*LAUNCHER, "status", f"outputs/{cache}"], cwd=folder)
    print(f"status: {seconds:.1f} s")
