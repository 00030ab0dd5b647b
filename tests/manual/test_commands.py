"""Every command in the manual, typed into Bash, in the order of its page.

A launch is planned as it stands, and then run with overrides at its end that make it short.
Accelerators are simulated, and the clusters are those of tests/clusters. The launches on the pages
in `ONLY_PLANNED` run only with RUN_ALL_EXAMPLES=1.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from launcher.cli.main import COMMANDS
from launcher.experiment.run import RunFolder
from tests.clusters import servers
from tests.clusters.common import put_on_path
from tests.clusters.tpu_slice import recorded_slice
from tests.config.buckets import VARIABLES, serving
from tests.helpers import ROOT, SMALL_SPEECH, TINY_BERT, launcher, needs, runs_of
from tests.manual.inputs import write_inputs
from tests.manual.pages import PAGES, blocks, commands
from tests.trainer.runners.ipu.common import stand_in_command

pytestmark = pytest.mark.slow

# Other tests run the same features, and these would add a tenth to the time of all tests.
ONLY_PLANNED = [
    f"{name}.md"
    for name in [
        "bert",
        "fastspeech2",
        "fine-tuning",
        "flax",
        "hardware",
        "inference",
        "ipu",
        "optimization",
        "presets",
        "tuning",
    ]
    if not os.environ.get("RUN_ALL_EXAMPLES")
]
# A launch that has nothing to do with its task trains the example, which compiles much faster.
ANY_TASK = "^(?!.*(task|debug|name=first|preset|ipu))"
OWN_MODEL = "task=script|spirals|classifier|contrastive|causal_lm|fastspeech2|init_from|mrpc_base"
SCORED = "name=(first|rates)|eval|inference|output_attentions|bert_base|fastspeech2.json"
SPEECH_MODEL = [word for word in SMALL_SPEECH if ".model." in word and "num_mels" not in word]

# A TPU VM inherits nothing, and must not look for a real bucket or TPU.
PASSED_ON = [*VARIABLES, "JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", *os.environ.keys() & {"XLA_FLAGS"}]

# What is added to a launch in which the pattern is found.
ADDITIONS = {
    "^(?!.*(train.epochs|inference))": "train.steps=2",
    "train.epochs": "train.epochs=0.4",
    "^(?!.*(task=script|name=first))": "export=false",
    f"^(?!.*(task=script|{SCORED}))": "eval.max_examples=0",
    SCORED: "eval.max_examples=2",
    f"^(?!.*({OWN_MODEL}))": "task.model={num_layers:2,hidden_size:16,num_heads:2}",
    f"^(?!.*({OWN_MODEL}|_files))": "task.data=generated task.generated_examples=64 "
    "task.sequence_length=16 task.model.vocab_size=64",
    "bert_base": "schedule.warmup_steps=1 batch.global_size=4 batch.micro=4",
    "task=squad(?!.*batch)": "batch.micro=2",
    "records": "batch.micro=4",
    "ipu_pod16": "batch.micro=2",
    "mrpc_base": f"task.init_from={TINY_BERT}",
    "fastspeech2": " ".join([*SPEECH_MODEL, "task.model.num_layers=1 task.samples=1"]),
    "dump/": "task.model.num_mels=4 batch.micro=2",
    "fastspeech2.json": "batch.accumulation=2 task.samples=0",
    "search.trials": "search.trials=2 eval.every_steps=1",
    "hardware=gpu|cluster=tpu_vm": "hardware.simulate=true",
    "cluster=(slurm|tpu_vm|background)": "cluster.wait=true",
    "cluster=tpu_vm": f"cluster.python={sys.executable} cluster.env=[{','.join(PASSED_ON)}]",
}
# A placement that has to stay leaves the tuner few layouts to compile.
FEW_LAYOUTS = (
    "task.data=generated task.sequence_length=16 task.model={num_layers:1,hidden_size:16} "
    "hardware.assignment=[[[0,0]]]"
)


def shortened(line, is_run=True):
    """The line with its additions. A launch must first pass `launcher plan` as it stands."""
    words = shlex.split(line)
    words = words[words.index("launcher") + 1 :]
    added = ""
    if words[:1] == ["resume"]:
        # 2000 steps become 4, which is still more than the shortened run has done.
        return re.sub(r"steps=(\d+)", lambda steps: f"steps={len(steps[1])}", line)
    if not is_run and (words[:1] == ["tune"] or "tuning.golden=latest" in words):
        return "true"
    if "tuning.golden=latest" in words or "auto" in words:
        added = FEW_LAYOUTS
    elif "--compile" in words and re.search("hardware=(tpu|gpu)", line):
        added = "hardware.simulate=true task.model={num_layers:2,hidden_size:16,num_heads:2}"
    elif not words or words[0] not in (*COMMANDS, "--help"):
        launcher("plan", *words)
        if not is_run:
            return "true"
        if re.search(ANY_TASK, line):
            line += " --config-dir examples/spirals/conf task=spirals"
        added = " ".join(text for pattern, text in ADDITIONS.items() if re.search(pattern, line))
        line = line.replace("seed=0,1,2", "seed=0")  # in a queue, each would start its own worker
    return f"{line} {shlex.join(added.split())}"


def bash(line, **options):
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def install(line, monkeypatch):
    """The tests' environment has the extras already. An example's package goes beside it."""
    if extra := re.fullmatch(r'pip install "\.\[(.*)\]"', line):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert extra[1] in project["optional-dependencies"], line
    else:
        bash(f"python -m {line} --no-index --no-build-isolation --target .site-packages")
        monkeypatch.setenv("PYTHONPATH", str(Path(".site-packages").absolute()), prepend=os.pathsep)


def follow(lines, monkeypatch, is_run=True):
    for line in lines:
        if line.startswith("export "):
            monkeypatch.setenv(*line.split()[1].split("="))
        elif line.startswith("pip install "):
            install(line, monkeypatch)
        elif line.startswith("mlflow ui "):  # a server, so only its store is looked for
            assert Path(line.partition("sqlite:///")[2]).is_file(), line
        elif "make " not in line:
            bash(shortened(line, is_run))


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """Where the README has been followed, since other pages go on with its runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reader"))
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        write_inputs()
        follow(commands("README.md"), patch)
        yield Path.cwd()


@pytest.fixture(autouse=True)
def as_a_reader(in_scratch_folder, readers_folder, monkeypatch):
    monkeypatch.chdir(readers_folder)


def test_the_readme():
    runs = [*runs_of("first"), *runs_of("rates")]
    assert {each.status().state for each in runs} == {"finished"}
    assert Path("outputs/rates/report.html").exists()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page not in ("README.md", "clusters.md")]
)
def test_a_page(page, monkeypatch):
    for module in ("mpi4py", "librosa", "mlflow", "optuna", "sqlalchemy"):
        needs(module)
    follow(commands(page), monkeypatch, is_run=page not in ONLY_PLANNED)
    monkeypatch.setenv("LAUNCHER_METRICS_FILE", "reported")
    for block in blocks(page, "python"):
        exec(block, {"os": os, "json": json, "step": 0, "loss": 1, "score": 1})


def test_the_page_on_clusters(monkeypatch, tmp_path):
    needs("gcsfs")
    lines = [
        line.replace("/mnt/", f"{tmp_path}/").replace("gs://corpus", "gs://bucket")
        for line in commands("clusters.md")
    ]
    with (
        servers.slurm_cluster(max_array_size=3),
        servers.kubernetes_api(),
        recorded_slice(monkeypatch, workers=4, chips=16),
        serving({"a.txt": Path("corpus/a.txt").read_bytes()}, monkeypatch),
    ):
        servers.create_volume("shared")
        follow(lines, monkeypatch)
        assert "jobset" in servers.run("kubectl", "get", "jobsets", "--output=name")
    on_the_slice = map(RunFolder, tmp_path.glob("bucket/**/runs/*"))
    runs = [*runs_of("seeds"), *on_the_slice, *runs_of("here")]
    assert [each.status().state for each in runs] == ["finished"] * 3


def test_the_commands_of_make(monkeypatch, tmp_path):
    """In the checkout. Each `make test` is narrowed to one test, and meets the IPU's stand-in."""
    monkeypatch.chdir(tmp_path)
    put_on_path(monkeypatch, "python3.8", f'#!/bin/sh\nexec {shlex.join(stand_in_command())} "$@"')
    to_run, *to_test = (line for page in PAGES for line in commands(page) if "make " in line)
    words = shlex.split(shortened(f"launcher output_dir={tmp_path} name=made"))[1:]
    bash(f"{to_run} {shlex.quote(f'ARGS={shlex.join(words)}')}", cwd=ROOT)
    assert [each.status().state for each in runs_of(tmp_path / "made")] == ["finished"]

    chosen = "(real_ipus and mrpc) or test_a_save_is_due_by_the_clock"
    files = "tests/trainer/runners/ipu/test_runner.py tests/trainer/test_loop.py"
    monkeypatch.setenv("PYTEST_ADDOPTS", f"{files} -k '{chosen}' --basetemp={tmp_path}/inner")
    for line in to_test:
        assert "1 passed" in bash(line.replace("/path/to/", ""), cwd=ROOT)
