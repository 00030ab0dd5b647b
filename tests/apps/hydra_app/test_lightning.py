"""The Lightning example, with only the skinny launcher beside it, here and on a real Slurm."""

import os
import shutil

import pytest

from tests.apps.hydra_app.common import peer, run
from tests.clusters.servers import drain, own_network, slurm_cluster
from tests.helpers import ROOT, column, lines, only_run, runs_of, wait_for
from tests.manual.pages import app_commands

pytestmark = pytest.mark.slow

TRAIN = ("--", "python", "train.py")


@pytest.fixture(scope="module")
def cluster():
    peer("lightning")
    # torch's rendezvous listens on every interface.
    with own_network(), slurm_cluster(max_array_size=9):
        yield


@pytest.fixture(autouse=True)
def in_the_example(cluster, in_scratch_folder, monkeypatch):
    shutil.copytree(ROOT / "examples/lightning", "app", ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.chdir("app")
    monkeypatch.setenv("PATH", str(peer("lightning").parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def typed(page, pattern, more=""):
    (line,) = (line for line in app_commands(page) if pattern in line)
    return run("bash", "-c", f"{line} {more}")


def assert_trained_as_one(folder, ranks, steps):
    assert folder.status().state == "finished", folder.status().reason
    logs = "".join(file.read_text() for file in folder.path.glob("log*.txt"))
    assert f"All distributed processes registered. Starting with {ranks} processes" in logs
    assert folder.status().steps_done == steps  # each rank has had its share of an epoch
    assert "val_loss" in folder.status().metrics


def test_the_manual_s_sweep_here():
    assert "widths:\n  - 64" in typed("hydra-apps.md", "plan")
    typed("hydra-apps.md", "name=rings cluster", "trainer.max_epochs=2")
    assert "2 to run" in typed("hydra-apps.md", "hydra/launcher", "trainer.max_epochs=2")
    assert "model.optimizer.lr" in typed("hydra-apps.md", "results")
    for folder in runs_of("rings"):
        assert len(column(folder, "val_loss")) == 2
        assert column(folder, "final_accuracy") == column(folder, "val_accuracy")[-1:]
    assert len(runs_of("rings")) == 6


def test_it_is_pruned_by_its_own_logs():
    """The sampler's seed gives two good rates, and then a poor one."""
    words = ("search.trials=3", "search.startup_trials=2", "search.objective=val_loss")
    rates = "model.optimizer.lr=0.01,0.02,1e-6"
    run(
        "launcher",
        "-m",
        "name=x",
        *words,
        "search.prune=true",
        *TRAIN,
        rates,
        "trainer.max_epochs=25",
    )
    states = {x.provenance().swept[0].partition("=")[2]: x.status() for x in runs_of("x")}
    assert states["1e-6"].state == "pruned"
    assert states["1e-6"].steps_done < states["0.01"].steps_done == 200


def test_the_readme_s_sweeps_on_slurm():
    more = "hydra.launcher.name=x hydra.launcher.workers=2 trainer.max_epochs=1 logger=tensorboard"
    assert "submitted 1 job" in typed("README.md", "accel_slurm", more)
    drain()
    assert [len(column(folder, "val_loss")) for folder in runs_of("x")] == [1, 1]


def test_two_processes_on_each_of_two_nodes():
    typed("hydra-apps.md", "name=nodes", "trainer.max_epochs=2")
    folder = only_run("nodes")
    assert "--ntasks-per-node=2" in (folder.path.parents[1] / "jobs/1/job.sh").read_text()
    assert_trained_as_one(folder, ranks=4, steps=4)


def test_lightning_starts_its_own_ranks_on_two_nodes_and_goes_on_after_a_requeue():
    words = ("name=x", "cluster=slurm", "hardware.hosts=2", "cluster.max_retries=0")
    words += ("task.grace_seconds=2",)  # with several ranks, Lightning hangs in its SIGTERM handler
    run(
        "launcher",
        *words,
        *TRAIN,
        "trainer.num_nodes=2",
        "trainer.devices=2",
        "trainer.max_epochs=40",
    )
    folder = only_run("x")
    wait_for(folder.last_save, seconds=300)
    run("scancel", "--me", "--batch", "--signal=USR1")
    drain()
    assert folder.status().attempts == 2
    assert "Restored all states from the checkpoint" in folder.log_file.read_text()
    assert_trained_as_one(folder, ranks=4, steps=80)
    assert [x["step"] for x in lines(folder) if "val_loss" in x] == list(range(1, 80, 2))


@pytest.mark.parametrize(
    ("page", "pattern"), [("README.md", "cluster=slurm"), ("hydra-apps.md", "name=pruned")]
)
def test_the_manual_s_other_launches_are_planned(page, pattern):
    (line,) = (line for line in app_commands(page) if pattern in line)
    run("bash", "-c", line.replace("launcher ", "launcher plan ", 1))


def test_torchrun_starts_the_ranks():
    command = ("--", "torchrun", "--nproc-per-node=2", "train.py", "trainer.devices=2")
    run("launcher", "name=x", *command, "trainer.max_epochs=1")
    assert_trained_as_one(only_run("x"), ranks=2, steps=4)
