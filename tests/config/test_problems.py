from pathlib import Path

import pytest

from tests.helpers import problems

CASES = [
    ("schedule.learning_rat=1", "did you mean schedule.learning_rate?"),
    ("+task.sequence_lenght=1", "did you mean task.sequence_length?"),
    ("++task.model.layers=1", "did you mean task.model.num_layers?"),
    ("learning_rate=1", "did you mean schedule.learning_rate?"),
    ("lr=1", "did you mean schedule.learning_rate?"),
    ("eval.metric=quality", "Add eval.goal=max or min"),
    ("checkpoint={keep_last:0,every_minutes:1}", "does nothing with checkpoint.keep_last=0"),
    ("trian.steps=1", "did you mean train.steps?"),
    ("optimiser=sgd", "did you mean optimizer?"),
    ("optimizer=sdg", "did you mean optimizer=sgd?"),
    ("optimizer.momentum=0.5", "belongs to optimizer=sgd"),
    ("seed=???", "seed=???: has no value"),
    ("seed=${nope}", "seed=${nope}: Interpolation key 'nope' not found"),
    ("seed=${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
    ("seed=${seed}", "Recursive"),
    (
        "schedule.learning_rate=-1",
        "schedule.learning_rate=-1: should be greater than or equal to 0",
    ),
    ("schedule.learning_rate=nan", "schedule.learning_rate=nan: should be a finite number"),
    ("schedule.learning_rate=true", "should be a number"),
    ("schedule.loss_scale.table={-1:2}", "the key -1 should be greater"),
    ("schedule.loss_scale.table=[1,2]", "should be a mapping"),
    ("schedule.loss_scale.unit=epoch", "does nothing without schedule.loss_scale.table"),
    ("schedule.loss_scale=4", "is a section"),
    ("task.model.num_heads=3", "does not divide task.model.hidden_size=128; use 2"),
    ("task.sequence_length=600", "task.model.max_positions=512"),
    ("task.train_files=missing.txt", "task.train_files=missing.txt: no file"),
    ("task.train_files=empty.txt", "empty.txt: the file is empty"),
    ("task.vocab_file=missing.txt", "no such file"),
    ("precision=fp16", "'float32', 'bfloat16' or 'float16'"),
    ("train.steps=1.5", "train.steps=1.5: should be a valid integer"),
    ("name=../elsewhere", "inside output_dir"),
    ("name=é", "to pass the value as text"),
    ("seed.deeper=1", "seed is a single value"),
    ("+schedule._target_=no.such.thing", "No module named 'no'"),
]


@pytest.mark.parametrize(("override", "words"), CASES)
def test_a_mistake_gives_one_problem_with_the_way_out(override, words):
    Path("empty.txt").touch()
    (problem,) = problems(override)
    assert words in problem


def test_mistakes_of_every_kind_are_listed_at_once():
    found = problems(
        "+task.typo=1",
        "seed=???",
        "log.window=${nope}",
        "schedule.learning_rate=-1",
        "task.model.num_heads=3",
        "task.train_files=missing.txt",
        "hardware=abacus",
    )
    keys = {problem.partition("=")[0] for problem in found}
    assert len(found) == len(keys) == 7


@pytest.mark.parametrize(
    "overrides",
    [
        ("task.model.hidden_size=wide", "task.model.num_heads=12"),
        ("search.trials=many", "search.seed=1"),
        ("schedule.learning_rate=${nope}", "schedule.end_learning_rate=0.5"),
    ],
)
def test_a_refused_value_causes_no_further_problems(overrides):
    assert len(problems(*overrides)) == 1


def test_a_users_yaml_is_the_schema_of_their_task():
    (problem,) = problems("task=line", "task.dropuot=0")
    assert "did you mean task.dropout?" in problem


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        (["seed=${nope}"], ("seed",)),
        (["train.steps=1.5"], ("train.steps",)),
        (["search.seed=1"], ("search.seed", "search.trials")),
        (["batch.global_size=7", "batch.micro=2"], ("batch.global_size", "batch.micro")),
        (["validation.batch={global_size:7,micro:2}"], ("validation.batch.global_size",)),
    ],
)
def test_a_problem_carries_its_keys(overrides, keys):
    (problem,) = problems(*overrides)
    assert problem.keys[: len(keys)] == keys
