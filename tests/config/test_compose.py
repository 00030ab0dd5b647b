from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from launcher.config.compose import GROUPS, Composer
from launcher.config.schema import KINDS, kind_of
from launcher.config.sources import built_in_conf
from launcher.config.validate import parse_config
from launcher.errors import InputError
from launcher.experiment.origin import Origin
from launcher.sweeps.points import Planner
from tests.helpers import composer, plan, problems

REQUIRED = {
    "script": {"command": "[x]"},
    "kubernetes": {"image": "x", "volume": "x"},
    "tpu_vm": {"slice": "x", "zone": "x"},
}
CHOICES = [f"{group}={option}" for group in GROUPS for option in Composer().options(group)]


def write(name, content):
    file = Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def required(group, option):
    return [f"{group}.{key}={value}" for key, value in REQUIRED.get(option, {}).items()]


def own_config(*overrides):
    return Planner(Origin(str(Path.cwd()), ("mine",))).plan(overrides).config


@pytest.mark.parametrize("choice", CHOICES)
def test_every_option_composes_as_in_stock_hydra(choice):
    overrides = [choice, "seed=3", "schedule.loss_scale.value=8", "log.window=${seed}"]
    overrides += required(*choice.split("="))
    with initialize_config_dir(str(built_in_conf()), version_base="1.3"):
        expected = OmegaConf.to_container(compose("config", overrides), resolve=True)
    values = composer().compose(overrides, [])
    if choice.startswith("experiment=bert"):
        expected["schedule"]["warmup_fraction"] = None  # gives way to the recipe's own warm-up
    elif choice.startswith("experiment"):
        expected["train"]["steps"] = expected["eval"]["every_steps"] = None  # to its epochs
    assert values == expected
    parse_config(values)


@pytest.mark.parametrize("group", KINDS)
def test_yaml_and_schemas_have_the_same_keys_and_defaults(group):
    for option in set(composer().options(group)) & set(KINDS[group]):
        values = composer().compose([f"{group}={option}", *required(group, option)], [])
        bare = {
            name: {
                key: values[name][key]
                for key in ("kind", "_target_", *REQUIRED.get(option, ()))
                if key in values[name]
            }
            for name in KINDS
        }
        assert parse_config(bare).to_values() == values


def test_every_key_in_conf_has_a_comment():
    for file in built_in_conf().glob("**/*.yaml"):
        if file.parent.name != "experiment":
            for line in file.read_text().partition("\nhydra:")[0].splitlines():
                is_setting = ": " in line and not line.lstrip().startswith(("-", "_target_"))
                assert not is_setting or "# " in line, f"{file}: {line}"


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_table_replaces_the_old_one_whole(prefix):
    write("mine/schedule/steps.yaml", "defaults: [piecewise, _self_]\ntable: {0: 0.1, 100: 0.2}\n")
    config = own_config("schedule=steps", f"{prefix}schedule.table={{0:1e-5,2500:1e-4}}")
    assert config.schedule.table == {0: 1e-5, 2500: 1e-4}


def test_single_entries_can_be_set_and_deleted():
    config = plan(
        "schedule=piecewise",
        "schedule.table={0:1,5:2}",
        "schedule.table.9=3",
        "~schedule.table.5",
        "optimizer.rate_factors.mlm_head.bias=2",
        "~optimizer.clip_norm",
    ).config
    assert config.schedule.table == {0: 1, 9: 3}
    assert config.optimizer.rate_factors == {"mlm_head.bias": 2}
    assert config.optimizer.clip_norm is None


def test_a_users_option_wins_over_the_built_in_one():
    write("mine/schedule/cosine.yaml", "end_learning_rate: 1e-5\n")
    schedule = own_config().schedule
    assert (kind_of(schedule), schedule.end_learning_rate) == ("cosine", 1e-5)
    assert schedule.warmup_fraction == plan().config.schedule.warmup_fraction


@pytest.mark.parametrize("start", ["", "\ufeff", "\ufeff\r\n\r\n", "# My recipe\r\n"])
@pytest.mark.parametrize("header", ["", "# @package _global_\r\n"])
def test_a_recipe_as_windows_saves_it(start, header):
    text = "defaults:\r\n  - override /optimizer: sgd\r\n\r\ntrain:\r\n  epochs: 3\r\n"
    write("mine/experiment/mine.yaml", start + header + text)
    config = own_config("+experiment=mine")
    assert (kind_of(config.optimizer), config.train.epochs, config.train.steps) == ("sgd", 3, None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("seed: 1\n  oops: [\n", "line 2"),
        ("seed: 1\nseed: 2\n", "duplicate key seed"),
        ("seed: 1\n".encode("utf-16"), "UTF-8"),
        ("just words\n", "key: value"),
    ],
)
def test_a_broken_file_is_named(content, words):
    write("mine/experiment/broken.yaml", content)
    with pytest.raises(InputError, match=f"broken.yaml.*{words}"):
        own_config("experiment=broken")


def test_the_command_line_beats_a_recipes_alternative():
    config = plan("experiment=bert_base", "train.epochs=2", "schedule.warmup_epochs=1").config
    assert (config.train.steps, config.schedule.warmup_steps) == (None, None)
    assert "alternatives" in problems("train.epochs=2", "train.steps=500")[0]


def test_a_name_that_looks_like_a_number_stays_as_typed():
    assert plan("name=1.10").config.name == "1.10"


def test_interpolations_reach_the_environment_and_hydra(monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    config = (
        Planner(Origin(str(Path.cwd())))
        .plan(["train.steps=${oc.env:STEPS}", "output_dir=${hydra:runtime.cwd}/o"])
        .config
    )
    assert (config.train.steps, config.output_dir) == (7, str(Path.cwd() / "o"))


def test_folders_and_globs_are_frozen_absolute_and_sorted():
    for name in ("b.txt", "a [1].txt", "deep/c.txt", ".DS_Store"):
        write(f"text/{name}", "words")
    Path("text/_SUCCESS").touch()
    expected = [str(Path("text", name).absolute()) for name in ("a [1].txt", "b.txt", "deep/c.txt")]
    assert list(plan("task.train_files=text/").config.task.train_files) == expected
    assert (
        list(plan("task.train_files=[text/*.txt,text/b.txt]").config.task.train_files)
        == expected[:2]
    )
