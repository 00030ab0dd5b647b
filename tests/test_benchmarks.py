"""The benchmarks in their short form. Some import private names, so a rename can break them.

Those in `ON_REQUEST` run only with RUN_ALL_EXAMPLES=1.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.apps.hydra_app.common import peer
from tests.clusters.servers import require
from tests.helpers import ROOT, TINY_BERT, from_hub, needs, shared

pytestmark = pytest.mark.slow

FOLDER = ROOT / "benchmarks"
NUMBER = r"-?\d[\d.e+-]*"
# What each prints last.
LAST_LINES = {
    "app_points": f"{NUMBER} without the imports, with identical configs",
    "app_sweep": f"2 workers: .* {NUMBER} .* times as fast",
    "browsing": f"the report has {NUMBER} MB",
    "check_points": f"points: .* {NUMBER} times as long",
    "debug_health": f"keeps {NUMBER} ",
    "decoder_speed": f"{NUMBER} tokens/s",
    "gpu_memory": rf"\| none \| {NUMBER} \| 1.00 ",
    "growth": f"points against 1: {NUMBER} times the memory",
    "large_models": rf"llama_tiny` \| 8 \| 2 \| {NUMBER}",
    "on_a_gpu": f"says {NUMBER} of the true peak",
    "overheads": f"{NUMBER} .* of the bare step's rate",
    "own_models": f"the stream: {NUMBER} times the memory",
    "plugin_start": f"{NUMBER} .* times as long",
    "rate_sweep": f"launcher: .* {NUMBER} times as fast",
    "script_metrics": f"{NUMBER} .* times the CPU time",
    "sharded_memory": f"rank 0 at {NUMBER}",
    "squad_fine_tuning": f"time ratio {NUMBER}",
    "squad_speed": f"{NUMBER} examples/s",
    "submit_points": f"status: {NUMBER} s",
    "tuning": f"configs: .* {NUMBER} times as long",
}
MARKS = dict.fromkeys(["gpu_memory", "large_models"], pytest.mark.gpu_compiler)
# These only do what other tests cover.
ON_REQUEST = ["app_sweep", "gpu_memory", "growth", "on_a_gpu", "own_models", "rate_sweep", "tuning"]
ON_REQUEST += ["browsing", "decoder_speed", "large_models", "sharded_memory"]
LEFT_OUT = ["timing", *([] if os.environ.get("RUN_ALL_EXAMPLES") else ON_REQUEST)]


def squad_arguments(paragraphs):
    """The peer's Python, and a file with the questions on so many paragraphs."""
    if not (python := ROOT / ".peers" / "bin" / "python").exists():
        pytest.skip("Transformers is not installed; run .ci/install-peers")
    from_hub(TINY_BERT)
    article = json.loads(shared("squad/dev-v1.1.json").read_bytes())["data"][0]
    article["paragraphs"] = article["paragraphs"][:paragraphs]
    Path("squad.json").write_text(json.dumps({"data": [article]}))
    return [python, "squad.json"]


def prepared_arguments(name):
    match name:
        case "app_points" | "app_sweep":
            return [peer("lightning")]
        case "decoder_speed":
            return [squad_arguments(1)[0], shared("text/sherlock-holmes.txt")]
        case "rate_sweep":
            return [sys.executable]
        case "squad_fine_tuning":
            return [*squad_arguments(1), "squad.json"]
        case "squad_speed" | "on_a_gpu":
            return squad_arguments(3)
        case "submit_points":
            require("sbatch")
        case "tuning":
            needs("alembic")
    return []


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(file.stem, marks=MARKS.get(file.stem, ()))
        for file in sorted(FOLDER.glob("*.py"))
        if file.stem not in LEFT_OUT
    ],
)
def test_a_benchmark_runs_and_prints_its_figures(name):
    command = [sys.executable, FOLDER / f"{name}.py", "--short", *prepared_arguments(name)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(LAST_LINES[name], done.stdout.splitlines()[-1]), done.stdout
