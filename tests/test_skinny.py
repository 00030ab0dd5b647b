"""accel-launcher-skinny, built and installed as users do, in an environment of its own.

.ci/check-installs also installs it from a git URL, and adds the trainer to it.
"""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.apps.hydra_app.common import write_app
from tests.clusters.servers import slurm_cluster
from tests.clusters.test_kubernetes import listed, make_pods, server, start  # noqa: F401
from tests.clusters.tpu_slice import recorded_slice
from tests.helpers import LINE, ROOT, column, launcher, only_run, runs_of

pytestmark = pytest.mark.slow

MAX_BYTES = 150e6
FIT = ("task=script", "task.command=[python3,fit.py]", "train.steps=3", "name=x")
TWO_HOSTS = (*FIT, "task.args.lr=0.1", "hardware.hosts=2")
ADVICE = 'needs the trainer extra; run pip install "./skinny[trainer]"'


def run(*command, status=0, **options):
    variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """The wheel is built from the source distribution, so that both are tested."""
    folder = tmp_path_factory.mktemp("skinny")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT / "skinny", cwd=folder)
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", *folder.glob("*.whl"))
    return folder / "venv"


@pytest.fixture
def skinny(venv, in_scratch_folder):
    shutil.copy(ROOT / "examples/script/fit.py", ".")
    return functools.partial(run, venv / "bin/launcher")


def assert_ran_on_two_hosts():
    folder = only_run("x")
    assert folder.status().state == "finished"
    assert column(folder, "step") == [0, 1, 2]
    assert "rank 1 of 2" in folder.rank_log_file(1).read_text()


def test_it_is_small_and_has_no_jax(venv):
    """The size is that of all files in the environment, with pip and the byte code."""
    assert int(run("du", "--summarize", "--bytes", venv).split()[0]) < MAX_BYTES
    assert "No module named 'jax'" in run(venv / "bin/python", "-c", "import jax", status=1)


def test_its_metadata_is_the_full_package_s(venv):
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = Distribution.at(*venv.glob("lib/*/site-packages/accel_launcher_skinny-*"))
    assert installed.version == full["version"]
    groups = full["entry-points"] | {"console_scripts": full["scripts"]}
    assert {(each.group, each.name, each.value) for each in installed.entry_points} == {
        (group, *entry) for group, entries in groups.items() for entry in entries.items()
    }
    with_trainer = [
        each
        for each in map(Requirement, installed.requires)
        if not each.marker or each.marker.evaluate({"extra": "trainer"})
    ]
    assert {Requirement(f"{each.name}{each.specifier}") for each in with_trainer} == set(
        map(Requirement, full["dependencies"])
    )


def test_a_local_sweep_and_the_commands_around_it(skinny):
    assert "task" in skinny("--help")
    assert skinny("--version") == launcher("--version").stdout
    words = ("-m", *FIT, "task.args.lr=0.01,0.1", "cluster.workers=2")
    skinny("plan", *words)
    skinny(*words)
    skinny("resume", "outputs/x", "train.steps=5")
    assert [column(each, "step") for each in runs_of("x")] == [[0, 1, 2, 3, 4]] * 2
    assert all(any(each.path.rglob("events.out.tfevents.*")) for each in runs_of("x"))
    assert skinny("status", "outputs/x", "--json").count('"finished"') == 2
    assert "rank 0 of 1" in skinny("logs", runs_of("x")[0].path)
    assert "task.args.lr" in skinny("results", "outputs/x", "--csv")
    skinny("cancel", "outputs/x")
    skinny("clean", "outputs/x")
    assert "Nothing is left" in launcher(*words).stdout


def test_the_wheel_has_the_hydra_plugin(venv):
    write_app()
    run(venv / "bin/python", "train.py", "-m", "hydra/launcher=accel", "hydra.launcher.name=x")
    assert only_run("x").status().metrics["objective"] == 0.1


def test_slurm(skinny):
    with slurm_cluster(max_array_size=3):
        skinny(*TWO_HOSTS, "cluster=slurm", "cluster.wait=true")
    assert_ran_on_two_hosts()


@pytest.mark.usefixtures("server")
def test_kubernetes(skinny, venv):
    cluster = ("cluster=kubernetes", "cluster.image=team/train:v1", "cluster.volume=shared")
    skinny(*TWO_HOSTS, *cluster, f"cluster.python={venv}/bin/python")
    (jobset,) = listed("jobsets")
    assert [each.wait(120) for each in [*map(start, make_pods(jobset))]] == [0, 0]
    assert_ran_on_two_hosts()


def test_tpu_vms(skinny, venv, monkeypatch):
    words = ("cluster=tpu_vm", "cluster.slice=pod", "cluster.zone=us-west4-a", "cluster.wait=true")
    words += ("hardware=tpu_v5e_8", "hardware.simulate=true", f"cluster.python={venv}/bin/python")
    with recorded_slice(monkeypatch):
        skinny(*TWO_HOSTS, *words)
    assert_ran_on_two_hosts()


@pytest.mark.parametrize(
    "line",
    [
        "",
        "plan task=mrpc",
        "task=fastspeech2 task.train_files=missing",
        "task=squad task.init_from=google/bert_uncased_L-2_H-128_A-2",
        "tune auto",
        "export outputs/x",
        "tensors outputs/x",
        "convert preset.json",
    ],
)
def test_asked_for_the_trainer_it_says_what_to_install(skinny, line):
    heading, problem = skinny(*line.split(), status=2).splitlines()
    assert heading == "launcher: 1 problem"
    assert problem.endswith(ADVICE)
    assert not Path("outputs").exists()


def test_a_bucket_address_reaches_a_script_with_no_storage_client(skinny):
    shown = skinny("task=script", "task.command=echo", "task.args.data_file=gs://bucket/a.txt")
    assert "--data_file=gs://bucket/a.txt" in shown


def test_the_trainer_s_python_names_say_so_too(venv):
    assert ADVICE in run(venv / "bin/python", "-c", "from launcher import Task", status=1)


def test_it_shows_the_trainer_s_runs_and_does_not_resume_them(skinny):
    launcher(*LINE, "name=x", "train.steps=2", "debug=health", "export=false")
    assert json.loads(skinny("status", "outputs/x", "--json"))["state"] == "finished"
    assert "loss" in json.loads(skinny("results", "outputs/x", "--json"))["metrics"]
    assert ADVICE in skinny("resume", "outputs/x", "train.steps=4", status=2)


def follow_advice(venv, refusal):
    advised = shlex.split(refusal.partition("run pip ")[2].splitlines()[0])
    run(venv / "bin/pip", *advised, "--no-compile", cwd=ROOT)
    assert "accel-launcher==" not in run(venv / "bin/pip", "list", "--format=freeze")


# These come last, since they add to the environment.


def test_the_report_is_an_extra(skinny, venv):
    skinny(*FIT, "task.args.lr=0.1")
    launcher(*LINE, "name=y", "train.steps=2", "debug=health", "export=false")
    follow_advice(venv, skinny("report", "outputs/x", status=2))
    skinny("report", "outputs/x", "outputs/y")
    assert "task.args.lr" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("words", "runs"),
    [
        (("-m", *FIT, "task.args.lr=interval(0.01,0.1)", "search.trials=2"), 2),
        ((*TWO_HOSTS, "cluster=mpi"), 1),
    ],
    ids=["search", "mpi"],
)
def test_the_advised_command_adds_an_extra(skinny, venv, words, runs):
    follow_advice(venv, skinny(*words, status=2))
    skinny(*words)
    assert [each.status().state for each in runs_of("x")] == ["finished"] * runs
