import runpy
from pathlib import Path
from typing import Literal

import pytest

from launcher import plugins
from launcher.config.compose import Composer
from launcher.config.defaults import base_schema, defaults_of
from launcher.config.schema import kind_of, kinds
from launcher.config.sources import BuiltInFolder, built_in_conf
from launcher.config.typed_text import value_of
from launcher.config.validate import parse_config
from launcher.config.values import leaves, lookup
from launcher.errors import InputError
from launcher.experiment.origin import Origin
from launcher.launch.points import Planner
from launcher.trainer.config.compose import TrainerComposer
from tests.config.stock_hydra import composed_by_hydra
from tests.helpers import composer, plan, problems

REQUIRED = {
    "script": {"command": "[x]"},
    "kubernetes": {"image": "x", "volume": "x"},
    "tpu_vm": {"slice": "x", "zone": "x"},
}
CHOICES = [
    f"{group}={option}"
    for group in TrainerComposer().groups()
    for option in Composer().options(group)
]


def write(name, content):
    file = Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def required(group, option):
    return [f"{group}.{key}={value}" for key, value in REQUIRED.get(option, {}).items()]


def own_config(*overrides):
    return Planner(Origin(str(Path.cwd()), ("mine",))).plan(overrides).config


@pytest.mark.slow
@pytest.mark.parametrize("choice", CHOICES)
def test_every_option_composes_as_in_stock_hydra(choice):
    overrides = [choice, "seed=3", "schedule.loss_scale.value=8", "log.window=${seed}"]
    overrides += required(*choice.split("=")) + ["task=causal_lm"] * ("=llama" in choice)
    expected = composed_by_hydra(overrides)
    values = composer().compose(overrides, [])
    if choice.startswith("experiment=bert"):
        expected["schedule"]["warmup_fraction"] = None  # gives way to the recipe's own warm-up
    elif choice.startswith("experiment"):
        expected["train"]["steps"] = expected["eval"]["every_steps"] = None  # to its epochs
    assert values == expected
    parse_config(values)


@pytest.mark.parametrize("group", kinds())
def test_an_option_composes_to_the_defaults_of_its_schema(group):
    for option in set(composer().options(group)) & set(kinds()[group]):
        values = composer().compose([f"{group}={option}", *required(group, option)], [])
        bare = {
            name: {
                key: values[name][key]
                for key in ("kind", "_target_", *REQUIRED.get(option, ()))
                if key in values[name]
            }
            for name in kinds()
        }
        assert parse_config(bare).to_values() == values


def test_no_default_is_written_twice():
    conf, repeated = BuiltInFolder("main", str(built_in_conf())), []
    for file in built_in_conf().glob("**/*.yaml"):
        name = str(file.relative_to(built_in_conf()))
        schema = conf.schema_of(name)
        defaults = defaults_of(schema) if schema else conf.defaults_under(name)
        repeated += [
            f"{name}: {key}"
            for key, value in leaves(conf.as_written(name)[1])
            if lookup(defaults, key, ...) == value_of(value)
        ]
    assert repeated == []


def test_every_key_has_its_meaning_in_the_reference():
    reference = runpy.run_path(str(built_in_conf().parent / "docs" / "keys.py"))["reference"]()
    assert [row for row in reference.splitlines() if row.endswith("|  |")] == []


def test_an_options_own_default_wins_over_a_users_copy_of_the_top_level_config():
    shared = "execution_mode:\n  recompute: false\n"
    write("mine/config.yaml", (built_in_conf() / "config.yaml").read_text() + shared)
    assert own_config("execution_mode=fsdp").execution_mode.recompute


@pytest.mark.parametrize(("group", "option"), [("cluster", "local"), ("schedule", "cosine")])
def test_an_option_of_no_kind_is_told_to_build_on_the_default_one(group, option):
    write(f"mine/{group}/ours.yaml", "{}")
    with pytest.raises(InputError, match=f"defaults: .{option}, _self_."):
        own_config(f"{group}=ours")


def test_a_users_file_builds_on_shared_keys_and_interpolates_a_default():
    text = "defaults: [shared/queue@_here_, _self_]\nkind: slurm\ncpus: ${.max_retries}\n"
    write("mine/cluster/ours.yaml", text)
    cluster = own_config("cluster=ours", "task.data=generated").cluster
    assert cluster.cpus == cluster.max_retries


def test_a_users_option_that_names_only_its_kind_has_that_kinds_defaults():
    write("mine/schedule/ours.yaml", "kind: polynomial\n")
    write("mine/hardware/ours.yaml", "kind: ipu\n")
    config = own_config("schedule=ours", "hardware=ours")
    assert (config.schedule.warmup_fraction, config.hardware.hosts) == (0.1, 1)


def test_a_plugins_option_needs_no_file(monkeypatch):
    class Batch(base_schema("cluster")):
        kind: Literal["batch"]
        queue: str
        slots: int = 3

    clusters = plugins.entry_points(plugins.CLUSTERS)
    monkeypatch.setitem(clusters, "batch", "elsewhere:Batch")
    monkeypatch.setitem(kinds(), "cluster", {"batch": Batch})
    found = []
    values = Composer().compose(["cluster=batch", "seed=${cluster.slots}"], found)
    assert (values["cluster"]["kind"], values["seed"]) == ("batch", 3)
    assert found == ["cluster.queue=???: has no value yet; give one, as cluster.queue=VALUE"]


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
