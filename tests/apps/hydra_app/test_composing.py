"""The app's side, in this process, against stock Hydra."""

import runpy
import shlex
import sys
import time
from pathlib import Path

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from launcher.apps.hydra_app.inside import forking
from launcher.apps.hydra_app.inside.composing import PointComposer
from launcher.apps.hydra_app.inside.freezing import Freezer, pin
from launcher.apps.hydra_app.inside.messages import Compose, Composed
from launcher.apps.hydra_app.inside.resolvers import ResolverWatch
from launcher.apps.hydra_app.inside.targets import target_doubts
from launcher.config.app_command import read_command
from launcher.errors import InputError
from tests.apps.hydra_app.common import write_app


@pytest.fixture
def composer(monkeypatch):
    write_app()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("PROJECT_ROOT", "")
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        runpy.run_path("nets.py")
        yield PointComposer(GlobalHydra.instance().hydra, "config")
    sys.modules.pop("nets", None)


def frozen(composer, *lines, unchecked=(), late=()):
    composed, request = Composed(), Compose([*lines], [*unchecked], [*late], {})
    Freezer(ResolverWatch(), request, composed).freeze(composer.compose(lines))
    composed.doubts += target_doubts(composed.config, unchecked)
    return composed


def as_written(config):
    return repr({k: x for k, x in OmegaConf.to_container(config).items() if k != "hydra"})


# Each is composed with both values in turn, so that the second reuses the first's config.
@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("model.width={} model=big", "3 4"),
        ("experiment=wide rate={}", "1e-3 null"),
        ("+new.key={} ~table.a", "1 text"),
        ("++table.c={} table={{a:5}}", "1.0 1"),
        ("table.a={} ~table +table={{a:9}}", "3 4"),
        ("table={}", "{a:3} {b:4}"),
        ("table={}", "null 4"),
        ("sizes={}", "[3] [4,5,6]"),
        ("sizes={}", "[3] 4"),
        ("sizes={}", "[1,0] [true,false] [1.0,0.0]"),
        ("rate={}", "0.0 -0.0"),
        ("sizes.0={} ~seed=0", "7 8"),
        ("model@teacher=big teacher.width={}", "3 true"),
        ("extras={}", "[flip,crop] [crop,flip]"),
        ("training.steps={} training.mode=slow", "4 '5'"),
        ("name={}", "${rate} 'a,b'"),
    ],
)
def test_points_are_composed_as_hydra_composes_them(composer, line, values):
    for value in values.split():
        lines = line.format(value).split()
        assert as_written(composer.compose(lines)) == as_written(hydra.compose("config", lines))


def test_a_reused_config_still_checks_types(composer):
    composer.compose(["training.steps=4"])
    with pytest.raises(InputError, match=r"training\.steps=many: .*Integer"):
        composer.compose(["training.steps=many"])


def test_values_are_resolved_unless_they_belong_to_the_run(composer, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/login")
    OmegaConf.register_new_resolver("cores", lambda: __import__("os").cpu_count())
    OmegaConf.register_new_resolver("range", range)
    late = {
        "rank": "${oc.env:RANK,0}",
        "job": "${oc.env:SLURM_JOB_ID}",
        "scratch": "${oc.env:SCRATCH}",
        "cores": "${cores:}",
        "object": "${range:3}",
        "id": "${uuid:}",
        "follows": "run-${id}",
    }
    lines = [f"+{key}='{text}'" for key, text in late.items()]
    composed = frozen(composer, "seed=2", "+text='\\${seed}'", *lines, late=["SCRATCH"])
    assert composed.doubts == []
    assert composed.config == {
        "training": {"steps": 3, "mode": "fast", "home": "here"},
        **{"seed": 2, "name": "run-2", "rate": 0.1, "twice": 0.2, "data": f"{Path.cwd()}/data"},
        **{"out": "${hydra:runtime.output_dir}", "logs": "${out}/${now:%H-%M-%S-%f}"},
        **{"table": {"a": 1, "b": 2}, "sizes": [1, 2], "text": "\\${seed}"},
        **{"model": {"_target_": "nets.Net", "width": 8}, **late},
    }
    assert (list(composed.drawn), list(composed.times)) == (["id"], ["%H-%M-%S-%f"])


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("rate=???", "rate", "has no value yet"),
        ("name=${nope}", "name", "'nope' not found"),
        ("name=${late_resolver:}", "name", "Unsupported interpolation"),
        ("name=${oc.env:NOT_SET}", "name", "NOT_SET"),
        ("name=${hydra:runtime.outptu_dir}", "name", "Hydra has no runtime.outptu_dir"),
        ("model._target_=nets.Nett", "model._target_", "Nett"),
        ("+model.dept=2", "model.dept", "did you mean model.depth?"),
        ("+model._args_=[1]", "model._args_", "multiple values"),
    ],
)
def test_a_mistake_is_named_and_can_be_let_pass(composer, line, key, words):
    ((found, problem),) = frozen(composer, line).doubts
    assert (found, words in problem) == (key, True), problem
    assert frozen(composer, line, unchecked=[key]).doubts == []


def test_missing_arguments_may_come_at_the_call(composer):
    assert frozen(composer, "~model.width", "+model._partial_=true").doubts == []


def test_pinning_undoes_edits_and_keeps_types_and_interpolations(composer):
    stored = frozen(composer, "+id=${uuid:}", "training.mode=slow")
    edits = ["rate=9", "+added=1", "~table.b", "sizes=[5]", "data=/moved", "training.steps=7"]
    config = composer.compose(["+id=${uuid:}", *edits])
    pin(config, stored.config, stored.drawn)
    assert "added" not in config
    assert (config.twice, config.table, config.sizes) == (0.2, {"a": 1, "b": 2}, [1, 2])
    assert (config.data, config.id) == (f"{Path.cwd()}/data", stored.drawn["id"])
    training = OmegaConf.to_object(config.training)
    assert (training.steps, training.mode.value, training.home) == (3, 2, Path("here"))
    config.seed = 5
    assert config.name == "run-5"


@pytest.mark.parametrize(
    ("typed", "words", "is_multirun"),
    [
        ("python -u train.py a=1 -m ~b", "python -u train.py", True),
        ("python -m pkg.train a=1 ~b -cn x=y", "python -m pkg.train -cn x=y", False),
        ("env A=1 uv run train a=1 ~b --multirun", "env A=1 uv run train", True),
        ("train -m a=1 ~b", "train", True),
        ("torchrun --nnodes=1 -m pkg.train a=1 ~b", "torchrun --nnodes=1 -m pkg.train", False),
        (
            "python -m torch.distributed.run t.py a=1 ~b",
            "python -m torch.distributed.run t.py",
            False,
        ),
    ],
)
def test_a_command_is_told_from_its_overrides(typed, words, is_multirun):
    command = read_command(shlex.split(typed))
    assert (" ".join(command.words), command.is_multirun) == (words, is_multirun)
    assert command.as_typed[-2:] == ["a=1", "~b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${oc.env:FOLD}-${oc.env:RANK,0}", "3-${oc.env:RANK,0}"),
        ("${hydra:runtime.choices.model}/${oc.env:RANK}", "small/${oc.env:RANK}"),
        ("${oc.env:RANK,${oc.env:FOLD,1}}", "${oc.env:RANK,'3'}"),
        ("${oc.env:RANK,1${oc.env:FOLD}}", "${oc.env:RANK,1${oc.decode:\"'3'\"}}"),
        ("${oc.env:RANK,'a,${oc.env:FOLD},b'}", "${oc.env:RANK,'a,3,b'}"),
        ("${oc.env:UNSET,1}${oc.env:HF_TOKEN}", "${oc.env:UNSET,1}${oc.env:HF_TOKEN}"),
    ],
)
def test_a_value_of_the_run_keeps_what_the_launch_knows(composer, monkeypatch, text, expected):
    monkeypatch.setenv("FOLD", "3")
    monkeypatch.setenv("HF_TOKEN", "abcdefgh")
    Path("conf/local").mkdir()
    OmegaConf.save({"x": text}, "conf/local/default.yaml")
    assert frozen(composer).config["local"] == {"x": expected}
    if "RANK," in text:
        both = OmegaConf.create([text, expected])
        assert both[0] == both[1]


def test_hydras_variables_are_frozen_and_read_in_the_run(composer, monkeypatch):
    stored = frozen(composer, "+hydra.job.env_set.MODE=a", "name=${oc.env:MODE}")
    assert (stored.doubts, stored.config["name"]) == ([], "${oc.env:MODE}")
    monkeypatch.setenv("HF_TOKEN", "abcdefgh")
    config = composer.compose(
        ["+hydra.job.env_set={MODE:b,NEW:c}", "hydra.job.env_copy=[HF_TOKEN]"]
    )
    pin(config, stored.config, stored.drawn)
    variables = OmegaConf.to_container(config.hydra.job.env_set)
    assert variables == {"MODE": "a", "HF_TOKEN": "${oc.env:HF_TOKEN}"}


def test_a_declared_sweep_is_resolved_first(composer):
    recipe = "# @package _global_\nhydra: {sweeper: {params: {rate: '${rates}', seed: '${nope}'}}}"
    Path("conf/experiment/grid.yaml").write_text(recipe)
    lines = ["+rates='1,2'", "experiment=grid"]
    assert composer.sweeper(lines)[0]["params"] == {"rate": "1,2", "seed": "${nope}"}


@pytest.mark.parametrize(
    ("code", "can_fork"),
    [
        ("RNG = default_rng()", False),
        ("RNG = default_rng(0)", True),
        ("def save(stamp=time.time()): ...", False),
        ("def save(): time.time()", True),
        ("seed(0); ID = os.urandom(4)", False),
    ],
)
def test_what_each_run_draws_on_import_prevents_a_fork(monkeypatch, code, can_fork):
    (file := Path("own.py").absolute()).write_text(code)
    monkeypatch.setattr(forking, "users_modules", lambda: {"own": str(file)})
    assert (forking.obstacle_in_code(time.time() + 1) is None) == can_fork
