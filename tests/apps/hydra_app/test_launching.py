import json
import random
import shlex
import sys
from pathlib import Path

import pytest

from tests.apps.hydra_app.common import APP, by_rate, run, seen_by, write_app
from tests.clusters.common import TOKEN, files_holding
from tests.helpers import column, launcher, only_run, runs_of, write_files


def imports():
    return len(Path(".imports").read_text().split())


def test_a_sweep_imports_once_and_is_extended_by_repeating_it():
    on_import = "import numpy.random"
    write_app("return {'loss': config.twice, 'drawn': numpy.random.rand()}", on_import)
    launcher("-m", "name=x", "cluster.workers=2", *APP, "rate=0.1,0.2,0.3", "seed=1")
    runs = by_rate()
    assert imports() == 1
    assert len({seen_by(each)[0]["pid"] for each in runs.values()}) == 3
    assert len({each.status().metrics["drawn"] for each in runs.values()}) == 3
    assert seen_by(runs[0.2])[0]["out"] == str(runs[0.2].path / "hydra")
    assert "- rate=0.2\n- seed=1" in (runs[0.2].path / "hydra/.hydra/overrides.yaml").read_text()

    Path("conf/model/big.yaml").write_text("{_target_: nets.Net, width: 128}")
    shown = launcher("name=x", *APP, "-m", "seed=1", "rate=3e-1,0.05").stdout
    assert "1 to run" in shown
    assert f"launcher -- {sys.executable} train.py seed=1 rate=0.05" in shown
    rows = map(json.loads, launcher("results", "outputs/x", "--json").stdout.splitlines())
    assert [(x["settings"], x["metrics"]["loss"]) for x in rows] == [
        ({"rate": rate}, rate * 2) for rate in (0.05, 0.1, 0.2, 0.3)
    ]


def test_each_attempt_gets_the_frozen_config_and_learns_of_its_checkpoint():
    write_app("""
        open(config.out + "/model.pt", "w").close()
        assert config.attempt != "1"
        return config.rate
    """)
    mine = ("+last=${oc.env:LAUNCHER_LAST_CHECKPOINT,null}", "+attempt=${oc.env:LAUNCHER_ATTEMPT}")
    launcher("name=x", *APP, "+id=${uuid:}", *mine, status=1)
    folder, config = only_run("x"), Path("conf/config.yaml")
    assert "AssertionError" in folder.status().reason
    config.write_text(config.read_text().replace("rate: 0.1", "rate: 0.7"))
    launcher("resume", "outputs/x")
    first, second = seen_by(folder)
    assert {key: x for key, x in second.items() if x != first[key] and key != "pid"} == {
        "last": str(folder.path / "hydra/model.pt"),
        "attempt": "2",
    }
    assert (
        "rate=0.3: was 0.1; add --adopt"
        in launcher("resume", "outputs/x", "--", "rate=0.3", status=2).stderr
    )
    shown = launcher("resume", "outputs/x", "--adopt", "--", "seed=1", status=2).stderr
    assert "1 problem" in shown
    assert "add rate=0.1 to keep it, or rate=0.7" in shown
    launcher("resume", "outputs/x", "--adopt", "--", "rate=0.3", "attempt=x", "~last")
    assert "last" not in seen_by(folder)[-1]
    assert folder.status().metrics["objective"] == 0.3


def test_all_problems_are_listed_and_the_way_out_works():
    write_app()
    sweep = ("-m", *APP, "model=small,bgi,big", "rate=???", "+model.dept=1")
    shown = launcher(*sweep, status=2).stderr
    assert "model=bgi: no such option; did you mean model=big?" in shown
    assert "rate=???: has no value yet" in shown
    assert not Path("outputs").exists()
    way_out = shlex.split(shown.partition("means it so, add ")[2].partition(" before --")[0])
    assert "2 points" in launcher("plan", *way_out, "--skip-invalid", *sweep).stdout


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            (*APP, "model.widht=3"),
            "model.widht: the app has no such key; did you mean model.width?",
        ),
        (("train.steps=3", "seed=1", *APP), "seed=1: does nothing for a Hydra app"),
        ((*APP, "hydra/launcher=joblib"), "set cluster=... before --"),
        (("--", sys.executable, "plain.py"), "is no Hydra app"),
        (("--", sys.executable, "broken.py"), 'broken.py", line 1'),
        (("--", sys.executable, "trian.py"), "trian.py: there is no such file"),
        (("--",), "no command follows"),
    ],
)
def test_bad_input_starts_nothing(words, expected):
    write_app()
    broken = "import missing_library\n" + Path("train.py").read_text()
    write_files({"plain.py": "import nets\nopen('trained', 'w')", "broken.py": broken})
    assert expected in run(sys.executable, "-m", "launcher", *words, status=2)
    assert not (Path("outputs").exists() or Path("trained").exists())


def test_a_python_without_the_launcher_trains_nothing():
    write_app(on_import="sys.modules['hydra_plugins'] = None")
    assert "its environment lacks the launcher" in launcher(*APP, status=2).stderr
    assert not Path("outputs").exists()


def test_a_module_with_declared_params_zipped_and_numbered():
    declared = "# @package _global_\nhydra: {sweeper: {params: {rate: '1,2', model: glob(*)}}}"
    write_app(**{"conf/experiment/grid.yaml": declared})
    module = ("--", sys.executable, "-m", "train", "experiment=grid", "seed=${hydra:job.num}")
    launcher("-m", "--zip", "name=x", *module)
    seen = [seen_by(each)[0] for each in by_rate().values()]
    assert sorted((x["rate"], x["model"]["width"], x["seed"]) for x in seen) == [
        (1, 64, 0),
        (2, 8, 1),
    ]


@pytest.mark.parametrize(
    "on_import",
    [
        "import threading; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
        "HOME = os.environ.get('LAUNCHER_RUN_DIR')",
    ],
)
def test_an_app_that_cannot_be_forked_is_started_anew(on_import):
    write_app(on_import=on_import)
    launcher("-m", "name=x", *APP, "rate=1,2")
    assert imports() == 3
    assert {rate: x.status().metrics["objective"] for rate, x in by_rate().items()} == {1: 1, 2: 2}


def test_a_forked_run_ends_as_a_python_would():
    on_import = "import random; random.seed(3)"
    write_app(
        "global kept; kept = open(config.out + '/kept', 'w'); kept.write(str(random.random()))",
        on_import,
    )
    launcher("name=x", *APP)
    assert (only_run("x").path / "hydra/kept").read_text() == str(random.Random(3).random())
    with Path("train.py").open("a") as file:
        file.write("    print('after the function')\n")
    assert "after the function" in launcher(*APP).stdout


def test_secrets_reach_the_app_and_no_file(monkeypatch):
    local = f"# @package _global_\ndb: {{password: {TOKEN}-a, url: 'u:${{db.password}}@h'}}"
    local += f"\nhydra: {{job: {{env_set: {{WANDB_API_KEY: {TOKEN}-d}}}}, help: {{footer: "
    local += f"'sql://u:{TOKEN}-e@h'}}}}"
    write_app(
        "print(seen); os.remove(file.name)\n"
        "return len(config.db.url + config.api_key + config.token)",
        **{"conf/local/default.yaml": local},
    )
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}-b")
    launcher("-m", "name=x", *APP, f"+api_key={TOKEN}-c", "+token=${oc.env:HF_TOKEN}", "seed=0,1")
    assert [x.status().metrics["objective"] for x in runs_of("x")] == [3 * len(TOKEN) + 10] * 2
    assert files_holding(TOKEN, "outputs") == []


def test_a_search_needs_a_direction_and_ranks_by_the_returned_value():
    write_app("return -abs(config.rate - 2)")
    search = ("-m", "name=x", "search.trials=3", *APP, "rate=1,2,4")
    assert "Add search.goal=max or min" in launcher(*search, status=2).stderr
    shown = launcher("search.goal=max", *search).stdout
    assert "the highest objective is from" in shown
    assert "train.py rate=2" in shown


def test_ranks_have_their_own_variables_and_only_the_first_is_heard():
    write_app(
        """
        with open(f"{config.out}/metrics.csv", "w") if RANK == 0 else open(os.devnull, "w") as log:
            log.write("step,loss\\n0,3\\n1,2\\n")
        return RANK + 10
    """,
        "RANK = int(os.environ.get('RANK', 0))",
    )
    words = ("name=x", "hardware.hosts=2", "hardware.processes_per_host=2")
    launcher(*words, *APP, "+place='${oc.env:RANK}/${oc.env:LOCAL_RANK}'")
    folder = only_run("x")
    assert sorted(x["place"] for x in seen_by(folder)) == ["0/0", "1/1", "2/0", "3/1"]
    assert (column(folder, "loss"), column(folder, "objective")) == ([3, 2], [10])


def test_a_target_is_imported_with_the_variables_and_options_that_hydra_gives():
    write_app(
        """
        hydra.utils.instantiate(config.model)
        choice = hydra.core.hydra_config.HydraConfig.get().runtime.choices["model"]
        return int(sys.modules["late"].SIZE + choice)
    """,
        **{f"conf/model/{name}.yaml": "{_target_: late.make}" for name in ("1", "2")},
        **{"late.py": "import os\nSIZE = os.environ.get('SIZE', '0')\ndef make(): ..."},
    )
    launcher("-m", "name=x", *APP, "model='1','2'", "+hydra.job.env_set.SIZE=4,5")
    assert sorted(x.status().metrics["objective"] for x in runs_of("x")) == [41, 42, 51, 52]
