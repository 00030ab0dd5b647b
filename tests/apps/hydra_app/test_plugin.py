import shutil
import sys
from pathlib import Path

import pytest

from hydra_plugins.accel_launcher import KEYS, SNAPSHOT_KEYS
from launcher.cli.hydra_plugin import RENAMED
from launcher.config.cluster import SnapshotSettings
from launcher.config.schema import kinds
from tests.apps.hydra_app.common import APP, by_rate, peer, run, write_app
from tests.helpers import ROOT, launcher, runs_of

# These are for the trainer, or for the launcher's own search.
NOT_FOR_THE_PLUGIN = {"kind", "demo_data", "prepare_data", "check_memory", "search_workers"}
ACCEL = ("train.py", "-m", "hydra/launcher=accel")


@pytest.mark.parametrize("cluster", KEYS)
def test_its_keys_are_the_cluster_s(cluster):
    keys = {RENAMED.get(key, f"cluster.{key}") for key in KEYS[cluster].split() if key != "args"}
    own = {key.removeprefix("cluster.") for key in keys if key.startswith("cluster.")}
    assert own == kinds()["cluster"][cluster].model_fields.keys() - NOT_FOR_THE_PLUGIN
    assert SNAPSHOT_KEYS.split() == list(SnapshotSettings.model_fields)


def test_other_hydra_programs_import_nothing_of_the_launcher():
    code = "import hydra, sys; hydra.main(version_base='1.3')(lambda _: print(*sys.modules))()"
    Path("other.py").write_text(code)
    modules = run(sys.executable, "other.py").split()
    assert "hydra_plugins.accel_launcher" in modules
    assert "launcher" not in modules


def test_both_ways_end_in_the_same_runs():
    write_app()
    run(sys.executable, *ACCEL, "hydra.launcher.name=x", "rate=1,2", "hydra.sweep.dir=usual")
    assert Path(".imports").read_text().count("\n") == 1
    assert Path("usual/1").resolve() == by_rate()[2].path / "hydra"
    assert "1 to run" in launcher("-m", "name=x", *APP, "rate=1,2,3").stdout
    shown = run(sys.executable, *ACCEL, "rate=1,???", status=2)
    assert "'hydra.launcher.unchecked=[rate]'" in shown


@pytest.mark.slow
@pytest.mark.parametrize("environment", [None, "hydra-1.4"])
def test_hydra_s_own_suites(environment):
    shutil.copy(Path(__file__).with_name("hydras_suites.py"), ".")
    python = peer(environment) if environment else sys.executable
    shown = run(python, "-m", "pytest", "-q", "--tb=short", "--basetemp=temp", "hydras_suites.py")
    assert f"{21 if environment else 20} passed" in shown


@pytest.mark.slow
@pytest.mark.parametrize("environment", ["lightning", "hydra-1.4"])
def test_the_optuna_sweeper_drives_it(environment):
    write_app("return abs(config.rate - 2)")
    sweeper = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=2")
    shown = run(peer(environment), *ACCEL, *sweeper, "rate=interval(0,4)", "hydra.sweep.dir=usual")
    (experiment,) = Path("outputs").glob("*/*/experiment.json")
    runs = by_rate(experiment.parent.relative_to("outputs"))
    assert len(runs) == 4
    best = min(abs(rate - 2) for rate in runs)
    assert f"best_value: {best}" in Path("usual/optimization_results.yaml").read_text()
    assert "the lowest objective is from" in shown


@pytest.mark.slow
def test_the_launcher_itself_works_on_hydra_1_4():
    write_app()
    command = (peer("hydra-1.4"), "-m", "launcher")
    run(
        *command,
        "-m",
        "name=x",
        "--",
        command[0],
        "train.py",
        "rate=1e-3,2",
        "sizes=extend_list(3)",
    )
    assert [x.config().task.app_config["sizes"] for x in runs_of("x")] == [[1, 2, 3]] * 2
    fit = ("task=script", f"task.command=[{sys.executable},{ROOT}/examples/script/fit.py]")
    run(*command, "-m", "name=y", *fit, "task.args.lr=1e-2,${seed}.1", "train.steps=2")
    assert [x.status().state for x in runs_of("y")] == ["finished"] * 2
