"""The layout that the launcher chooses on a CPU, and skipping the padding of a user's task."""

import json
import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from launcher.config.task import ModelSize
from launcher.errors import InputError
from launcher.experiment.naming import run_name
from launcher.experiment.origin import Origin
from launcher.launch.points import Planner
from launcher.trainer.memory_check import MemoryCheck
from launcher.trainer.plan import auto_layout
from launcher.trainer.plan.auto_layout import Measured, with_auto_layout
from launcher.trainer.runners.xla import cpu_products
from tests.helpers import (
    OWN_CONF,
    asked,
    assert_same_losses,
    data_problems,
    launcher,
    only_run,
    own,
    plan,
    problems,
    workload,
)

SQUAD = "task=squad", "task.model={hidden_size:384,num_heads:12,vocab_size:30000}"
WORDS = *own("own_tasks.Words"), "task.skip_padding={length:count,axes:{ids:0,pairs:[0,1]}}"


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(auto_layout, "_cores", lambda: 4)
    monkeypatch.setattr(auto_layout, "_memory_bytes", lambda: 2**34)


def factors(made):
    batch = made.layout.batch
    return batch.micro, batch.accumulation, batch.replicas


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", (1, 4, 4)),
        ("batch.global_size=6", (1, 2, 3)),
        ("batch.replicas=2", (1, 16, 2)),
        ("batch.micro=8", (8, 1, 1)),
        ("batch.micro=8 batch.global_size=16", (8, 1, 2)),
        ("batch.accumulation=2", (4, 2, 4)),
        ("cluster.workers=2", (1, 8, 2)),
        ("cluster=slurm cluster.cpus=8 task.data=generated", (1, 2, 8)),
        ("train.steps=2", (16, 1, 1)),
        ("hardware=gpu", (16, 1, 1)),
        ("execution_mode=fsdp", (16, 1, 1)),
    ],
)
def test_the_choice_keeps_the_global_batch_and_what_was_typed(four_cores, words, expected):
    assert factors(plan(*SQUAD, *words.split())) == expected


def test_the_choice_is_no_part_of_the_identity_and_cannot_be_typed(four_cores, monkeypatch):
    first = plan(*SQUAD)
    monkeypatch.setattr(auto_layout, "_cores", lambda: 1)
    assert factors(other := plan(*SQUAD)) != factors(first)
    assert run_name(other.identity) == run_name(first.identity)
    assert "auto_layout.micro" in problems("auto_layout.micro=2")[0]


def test_buckets_follow_the_lengths_and_have_to_repay_their_compiles(four_cores):
    measured = Measured(ModelSize(1, 1, 384), 1000, [60, 64, 150, 160] * 32)

    def buckets(*words):
        return with_auto_layout(plan(*SQUAD, *words), measured).layout.length_buckets

    assert (buckets(), buckets("train.steps=12")) == ((64, 160), (160,))
    assert buckets("execution_mode.length_buckets=[]") == ()
    assert buckets("execution_mode.length_buckets=[200]") == (200,)


def test_advice_on_memory_keeps_the_global_batch_of_a_chosen_layout(four_cores, monkeypatch):
    def measure(self, made):
        micro = made.layout.batch.micro
        return SimpleNamespace(peak_memory_bytes=micro, memory_limit_bytes=2, fits=micro <= 2)

    monkeypatch.setattr(MemoryCheck, "_measure", measure)
    words = *SQUAD, "task.data=generated", "train.steps=1000"
    with pytest.raises(InputError, match=r"batch\.micro=2 batch\.global_size=16 keeps"):
        MemoryCheck(plan(*words, "batch.micro=4", "batch.global_size=16")).report()


def plan_with_recipe(folder, text, *words):
    (folder / "experiment").mkdir()
    (folder / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{text}")
    return Planner(Origin(str(folder), (str(folder),))).plan([*SQUAD, "experiment=mine", *words])


def test_a_file_can_ask_for_no_buckets(four_cores, tmp_path):
    made = plan_with_recipe(tmp_path, "execution_mode: {length_buckets: []}")
    measured = Measured(ModelSize(1, 1, 384), 1000, [60] * 128)
    assert with_auto_layout(made, measured).layout.length_buckets == ()


@pytest.mark.parametrize(("mode", "expected"), [("replicated", (1, 4, 4)), ("fsdp", (16, 1, 1))])
def test_a_choice_that_was_copied_into_a_file_is_made_anew(four_cores, tmp_path, mode, expected):
    text = "auto_layout: {replicas: 2, micro: 3}"
    assert factors(plan_with_recipe(tmp_path, text, f"execution_mode={mode}")) == expected


@pytest.mark.parametrize(
    ("words", "workers"),
    [
        ("seed=0,1,2", 3),
        ("seed=range(9)", 4),
        ("seed=0,1 cluster.workers=1", 1),
        ("task/model=tiny,base", 1),
        ("seed=0,1 task=line", 1),
        ("seed=0,1 hardware=gpu", 1),
    ],
)
def test_only_small_built_in_models_share_the_machine(four_cores, words, workers):
    points = asked(*words.split()).planned.points
    assert {point.config.cluster.local_workers for point in points} == {workers}


@pytest.mark.slow
def test_a_users_task_gets_replicas_and_buckets_and_the_same_losses(reference):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two cores")
    words = *WORDS, "train.steps=8", "log.every_steps=1"
    command = (
        "--config-dir",
        OWN_CONF,
        *words,
        "name=x",
        "export=false",
        "+task.claimed_width=100000",
    )
    shown = json.loads(launcher("plan", "--compile", "--json", *command).stdout)
    launcher(*command)
    run = only_run("x")
    chosen = run.config().auto_layout
    assert chosen.replicas > 1 and chosen.length_buckets
    assert run.config_values()["auto_layout"] == shown["config"]["auto_layout"]
    assert_same_losses(run, reference(*words))
    launcher("resume", run.path, "batch.micro=4", "train.steps=9")
    assert (run.config().auto_layout.micro, run.status().steps_done) == (None, 9)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("+task.is_masked=false", "losses change when its padding is cut off"),
        ("+task.is_masked=false +task.least=0", "losses change"),
        ("+task.is_masked=false +task.block=16", "losses change"),
        ("+task.is_noisy=true", "losses change"),
        (
            "task.skip_padding={length:ids,axes:{ids:0}}",
            "should name a field with one whole number",
        ),
        ("task.skip_padding={length:count,axes:{id:0}}", "did you mean ids?"),
        ("task.skip_padding={length:count,axes:{ids:1}}", "has no such axis"),
        ("execution_mode.length_buckets=[64]", "below the task's length of 64"),
    ],
)
def test_padding_that_cannot_be_cut_is_refused(words, said):
    assert said in data_problems(*WORDS, "execution_mode.length_buckets=[16]", *words.split())


def test_a_model_need_only_take_the_lengths_of_its_buckets():
    loaded = workload(*WORDS, "execution_mode.length_buckets=[16]", "+task.block=16")
    assert loaded.plan.layout.length_buckets == (16,)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_products_keep_their_values_in_the_forms_for_a_cpu(monkeypatch, has_instructions):
    monkeypatch.setattr(cpu_products, "has_bfloat16_instructions", lambda: has_instructions)
    cpu_products.use_fast_products()
    x, kernel = np.arange(24).reshape(2, 3, 4) % 5, np.arange(20).reshape(4, 5) % 3
    gradients = jax.jit(jax.grad(lambda x, kernel: (x @ kernel).sum(), argnums=(0, 1)))
    lowered = gradients.lower(*(narrow := [jnp.bfloat16(each) for each in (x, kernel)]))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert [line.endswith("f32>") for line in products] == [has_instructions] * 2
    of_x, of_kernel = lowered.compile()(*narrow)
    assert (of_x == kernel.sum(1)).all() and (of_kernel == x.sum((0, 1))[:, None]).all()
