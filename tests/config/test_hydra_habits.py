"""hydra.searchpath, lists of options, and resolvers of the user's own."""

import json
import sys
from pathlib import Path

import pytest
from omegaconf.basecontainer import BaseContainer

from launcher.cli.main import run
from launcher.config.compose import Composer
from launcher.errors import InputError
from tests.config.own_files import SCRIPT, points, write

REGISTER = (
    "from omegaconf import OmegaConf\n"
    "OmegaConf.register_new_resolver('scaled', lambda rate, size: rate * size / 256)\n"
)
SCALED = "schedule.learning_rate=${scaled:0.5,64}"


@pytest.fixture(autouse=True)
def own_resolvers(monkeypatch):
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.parametrize("entry", ["file://{}/far_off/conf", "far_off/conf", "pkg://far_off.conf"])
def test_the_search_path_is_followed(entry, capsys):
    entry = entry.format(Path.cwd())
    write("far_off/conf/schedule/far.yaml", "defaults: [constant, _self_]\nlearning_rate: 0.123")
    write("far_off/conf/__init__.py", "")
    write("conf/top.yaml", f"defaults: [config, _self_]\nhydra: {{searchpath: ['{entry}']}}")
    (point,) = points("-cn", "top", "schedule=far")
    assert point.config.schedule.learning_rate == 0.123
    assert str(Path("far_off/conf").resolve()) in point.origin.config_dirs
    assert run(["plan", "--json", f"hydra.searchpath=['{entry}']", "schedule=far"]) == 0
    assert json.loads(capsys.readouterr().out)["config"]["schedule"]["learning_rate"] == 0.123


def test_a_search_path_that_cannot_be_followed_is_named(capsys):
    assert run(["plan", "hydra.searchpath=[file://nowhere]"]) == 2
    assert "hydra.searchpath: file://nowhere is no folder" in capsys.readouterr().err
    write("conf/experiment/e.yaml", "hydra: {searchpath: [conf]}")
    with pytest.raises(InputError, match=r"hydra\.searchpath.*primary config"):
        points("experiment=e")


def test_a_list_of_options_is_merged_in_order():
    write("conf/experiment/a.yaml", "defaults: [override /optimizer: sgd]\nseed: 1\nname: a")
    write("conf/experiment/b.yaml", "seed: 2")
    (point,) = points("+experiment=[a, b]")
    assert (point.config.seed, point.config.name, point.config.optimizer.kind) == (2, "a", "sgd")
    assert [x.config.seed for x in points("-m", "experiment=[a,b],[b,a]")] == [2, 1]
    with pytest.raises(InputError, match="no such option as bb; did you mean experiment=b"):
        points("experiment=[a,bb]")


def test_the_files_that_were_read_are_known():
    write("conf/experiment/a.yaml", "defaults: [override /schedule: own]")
    write("conf/experiment/unused.yaml", "seed: 2")
    write("conf/schedule/own.yaml", "defaults: [constant, _self_]")
    composer = Composer(["conf"])
    composer.compose(["experiment=a"], [])
    assert {file.name for file in composer.files_read} == {"a.yaml", "own.yaml"}


def test_resolvers_are_loaded_from_the_config_folder_only_when_one_is_needed():
    write("conf/resolvers.py", REGISTER + "open('loaded', 'w').close()")
    points("seed=${train.steps}")
    assert not Path("loaded").exists()
    assert points(SCALED)[0].config.schedule.learning_rate == 0.125


def test_the_tasks_module_may_register_a_resolver():
    write("registering_task.py", REGISTER + "class Mine: pass")
    write("conf/task/mine.yaml", "_target_: registering_task.Mine")
    assert points("task=mine", SCALED)[0].config.schedule.learning_rate == 0.125


def test_a_resolver_that_cannot_work_says_why(monkeypatch):
    Path("conf").mkdir()
    with pytest.raises(InputError, match=r"scaled; register it .* in resolvers\.py"):
        points(SCALED)
    write("conf/resolvers.py", REGISTER)
    monkeypatch.setenv("MY_TOKEN", "madeup")
    with pytest.raises(InputError, match="scaled would be given a secret"):
        points(*SCRIPT, "task.args.a='${scaled:${oc.env:MY_TOKEN},1}'")
    write("other/resolvers.py", "\n1 / 0")
    with pytest.raises(InputError, match=r"ZeroDivisionError.*resolvers\.py, line 2"):
        points("-cd", "other", "seed=${nothing:1}")
