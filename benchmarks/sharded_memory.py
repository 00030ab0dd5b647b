"""Each rank's peak memory under FSDP on four ranks, as a share of the whole state."""

import json
import math
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from timing import LAUNCHER, sized

RANKS = sized(4, short=2)
MODEL = sized("{num_layers:15,hidden_size:1024,num_heads:16,vocab_size:4096}", short="{}")
RUN = ["task=causal_lm", f"task.model={MODEL}", "task.data=generated", "task.sequence_length=16"]
RUN += ["execution_mode=fsdp", "batch.micro=1", "cluster=mpi", f"hardware.hosts={RANKS}"]
RUN += ["eval.max_examples=0", "export=false", "checkpoint.every_steps=2", "checkpoint.keep_last=1"]


def peaks(words, folder):
    """By rank: the kernel's high-water mark of resident memory, as last seen."""
    process, found = (
        subprocess.Popen([*LAUNCHER, *words], cwd=folder, stdout=subprocess.DEVNULL),
        {},
    )
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for child in psutil.Process(process.pid).children(recursive=True):
                if (rank := child.environ().get("PMI_RANK")) is not None:
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    peak = 1024 * int(status.split("VmHWM:")[1].split()[0])
                    found[int(rank)] = max(found.get(int(rank), 0), peak)
        time.sleep(0.05)
    assert process.returncode == 0
    return [found[rank] for rank in range(RANKS)]


def state_bytes(folder):
    (file,) = Path(folder).glob("outputs/x/runs/*/checkpoints/*/checkpoint.json")
    arrays = json.loads(file.read_bytes())["arrays"].values()
    return sum(4 * math.prod(each["shape"]) for each in arrays)


with tempfile.TemporaryDirectory() as scratch:
    stages = {
        "start, steps and saves": [*RUN, "name=x", "train.steps=4"],
        "resume, steps and a save": ["resume", "outputs/x", "train.steps=6"],
    }
    for name, words in stages.items():
        (first, *others), whole = peaks(words, scratch), state_bytes(scratch)
        print(
            f"{name}: the largest rank peaks at {max(first, *others) / whole:.2f} of the state's "
            f"{whole / 2**30:.2f} GiB, and rank 0 at {first / min(others):.2f} of the lowest"
        )
