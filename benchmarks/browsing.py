"""`list` and `report` with ten times as many experiments and runs."""

import json
import math
import shutil
import subprocess
import tempfile
from pathlib import Path

from timing import LAUNCHER, measure, sized, spread

EXPERIMENTS, RUNS = sized((1000, 2000), short=(20, 20))
ROUNDS = sized(3, short=1)
SCRIPT = ["task=script", "task.command=[echo]", "log.tensorboard=false"]


def copy_run(source, target, number):
    """Another point of the sweep, with three metrics at 100 steps."""
    shutil.copytree(source, target)
    for name in ("plan.json", "origin.json", "config.yaml"):
        (target / name).write_text((source / name).read_text().replace("7777", str(number)))
    lines = [
        {"step": step, "loss": 2 + math.sin(number + step), "accuracy": step / 100, "rate": number}
        for step in range(100)
    ]
    (target / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    status = json.loads((target / "status.json").read_text()) | {"metrics": lines[-1]}
    (target / "status.json").write_text(json.dumps(status))


def fill(folder, source, experiments, runs):
    for experiment in (folder / f"x{number}" for number in range(experiments)):
        shutil.copytree(source, experiment, ignore=shutil.ignore_patterns("runs", "code"))
        for number in range(runs):
            copy_run(next(source.glob("runs/*")), experiment / f"runs/n_{number}-{number}", number)
    return folder


with tempfile.TemporaryDirectory() as scratch:
    launch = [*LAUNCHER, *SCRIPT, "name=x", "task.args.n=7777"]
    subprocess.run(launch, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
    source = Path(scratch, "outputs/x")
    cases = {
        "list": (
            f"{EXPERIMENTS:,} experiments of 2 runs",
            (EXPERIMENTS // 10, 2),
            (EXPERIMENTS, 2),
        ),
        "report": (f"{RUNS:,} runs", (1, RUNS // 10), (1, RUNS)),
    }
    for command, (subject, *sizes) in cases.items():
        folders = [fill(Path(scratch, f"{command}{size}"), source, *size) for size in sizes]
        rounds = [[measure([*LAUNCHER, command, x]) for x in folders] for _ in range(ROUNDS)]
        time, memory = (spread([b[n] / a[n] for a, b in rounds]) for n in (0, 1))
        print(
            f"{command} over {subject}: {min(b[0] for _, b in rounds):.1f} s, which is {time} "
            f"times the time and {memory} times the memory of a tenth"
        )
    print(f"the report has {(folders[1] / 'report.html').stat().st_size / 1e6:.0f} MB")
