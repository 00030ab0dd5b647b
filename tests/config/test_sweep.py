import itertools
import re
from pathlib import Path

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.config.values import leaves
from launcher.errors import InputError
from tests.config.stock_hydra import composed_by_hydra
from tests.helpers import asked, composer, launcher


def swept(*words):
    return [" ".join(point.swept) for point in asked(*words).planned.points]


def refusal(*words):
    with pytest.raises(InputError) as caught:
        asked(*words)
    return caught.value.problems


def test_the_points_and_their_order_are_hydras():
    lines = ["optimizer=sgd,adam", "seed=range(5,0,-2)", "batch.micro=choice(2,4)"]
    lines += ["task.frozen=[],['a b',c]", "schedule.learning_rate=sort(0.3,1e-4)"]
    expected = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(lines), None)
    assert swept(*lines) == [" ".join(point) for point in expected[0]]


def test_globs_and_decimal_ranges():
    assert swept("optimizer=glob(ada*,exclude=adamw)") == ["optimizer=adam"]
    rates = asked("schedule.learning_rate=range(0.1,0.35,0.1)").planned.points
    assert [point.config.schedule.learning_rate for point in rates] == [0.1, 0.2, 0.3]
    assert sorted(swept("seed=shuffle(range(3))")) == ["seed=0", "seed=1", "seed=2"]


def test_zip_pairs_values():
    assert swept("--zip", "seed=1,2", "batch.micro=4,8") == [
        "seed=1 batch.micro=4",
        "seed=2 batch.micro=8",
    ]
    crossed = swept(
        "seed=1,2", "optimizer=sgd,adam", "batch.micro=4,8", "--zip-keys=seed,batch.micro"
    )
    assert crossed[1:3] == [
        "seed=1 optimizer=adam batch.micro=4",
        "seed=2 optimizer=sgd batch.micro=8",
    ]
    assert len(crossed) == 4


def test_duplicates_run_once_but_a_swept_logging_key_counts():
    planned = asked("schedule.learning_rate=0.001,1e-3,0.01").planned
    assert (len(planned.points), planned.duplicates) == (2, 1)
    assert len(swept("log.window=1,2")) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed=range(1000000000000)"], "1,000,000,000,000 points, past the limit of 100,000"),
        (["seed=range(1000)", "train.steps=range(1,102)"], "1000 x 101 makes 101,000 points"),
        (["seed=range(0,5,0)"], "never ends"),
        (["seed=range(3,3)"], "holds no values"),
        (["optimizer=glob(x*)"], "holds no values"),
        (["seed=1,2", "seed=3"], "more than once"),
        (["schedule.learning_rate=interval(0,1)"], "add search.trials=N"),
        (["--zip", "seed=1,2", "batch.micro=1,2,4"], "seed has 2, batch.micro has 3"),
        (["--zip-keys=sead", "seed=1,2"], "did you mean seed?"),
        (["name=a,b"], "name: differs between points"),
        (["search.trials=3"], "nothing to search"),
        (["search.trials=3", "optimizer.clip_norm=tag(log,interval(0,1))"], "interval above 0"),
        (["search.trials=3", "optimizer.beta1=interval(0.5,1.0)"], "should be less than 1"),
        (["search.prune=true"], "does nothing without search.trials"),
    ],
)
def test_bad_sweeps_are_refused(words, message):
    assert message in " ".join(refusal(*words))


def test_a_recipe_can_declare_its_sweep():
    Path("mine/experiment").mkdir(parents=True)
    recipe = "hydra:\n  sweeper:\n    params:\n      seed: 1,2\n      optimizer: sgd,adam\n"
    Path("mine/experiment/grid.yaml").write_text(recipe)
    words = ("plan", "-cd", "mine", "experiment=grid")
    assert "4 points, 2 programs" in launcher(*words, "-m").stdout
    assert "2 points, 1 program " in launcher(*words, "-m", "optimizer=lamb").stdout
    assert "seed=1,2: is a sweep; add -m" in launcher(*words, status=2).stderr
    Path("mine/experiment/grid.yaml").write_text(recipe + "  mode: MULTIRUN\n")
    assert "4 points" in launcher(*words).stdout


def test_awkward_values_give_short_distinct_names():
    values = ["a/b", "a b", "a_b", "日本語", "中文", "../..", "x" * 300, "x" * 301]
    sweep = "task.args.text=" + ",".join(f"'{value}'" for value in values)
    names = [
        point.name for point in asked("task=script", "task.command=true1", sweep).planned.points
    ]
    assert len(set(names)) == len(values)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9_.-]{10,59}", name) for name in names)


OVERRIDES = st.fixed_dictionaries(
    {},
    optional={
        "optimizer": st.sampled_from(["sgd", "lamb"]),
        "schedule": st.sampled_from(["constant", "polynomial"]),
        "task/model": st.sampled_from(["base", "large"]),
        "seed": st.integers(0, 99),
        "schedule.learning_rate": st.floats(1e-9, 10),
        "++optimizer.weight_decay": st.sampled_from(["0", "1e-2", "${schedule.learning_rate}"]),
        "task.model.num_layers": st.sampled_from([1, 3, "${log.window}"]),
        "log.window": st.integers(1, 9),
        "log": st.just("{level:debug,tensorboard:false}"),
        "task.frozen": st.sampled_from(["[]", "[a,'b c']", "['${precision}']"]),
        "name": st.sampled_from(["null", "'é 日本'", "run_${seed}", "${task.model.hidden_size}"]),
    },
).flatmap(lambda chosen: st.permutations([f"{key}={value}" for key, value in chosen.items()]))


@settings(max_examples=25, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(OVERRIDES)
def test_the_shortcut_equals_a_full_compose(lines):
    """The one composer serves every example, so a leak from point to point would show too."""
    problems = []
    ours = composer().compose(lines, problems)
    hydras = composed_by_hydra(lines)
    assert (dict(leaves(ours)), problems) == (dict(leaves(hydras)), [])


def test_every_point_sees_the_same_moment():
    points = asked("name=${now:%H%M%S%f}", "seed=range(3)").planned.points
    assert all(a.config.name == b.config.name for a, b in itertools.pairwise(points))
