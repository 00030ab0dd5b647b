"""list, diff, and results over several experiments."""

import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.cli.main import run
from tests.helpers import ended_runs, launcher, script

LOSS = {"loss": lambda rate, seed, **_: 100 * rate + seed}


@pytest.fixture
def typed(capsys):
    def output(*words, status=0):
        capsys.readouterr()
        assert run([*map(str, words)]) == status
        out, error = capsys.readouterr()
        return [*map(json.loads, out.splitlines())] if "--json" in words else out + error

    return output


@pytest.fixture
def two():
    ended_runs("a", *script("", "task.args.rate=0.01,0.1", "task.args.tag=x", "seed=0,1"), **LOSS)
    ended_runs("team/b", *script("", "task.args.rate=1e-2", "task.args.tag=x", "seed=1,2"), **LOSS)


def edit_record(name, **changes):
    file = Path("outputs", name, "experiment.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_list_shows_every_experiment_and_filters(two, typed):
    edit_record("a", created="2020-01-01T00:00:00+00:00")
    with ended_runs("c", *script("", "task.args.rate=1"), **LOSS)[0].take() as writer:
        writer.update(state="failed")

    def names(*flags):
        return [Path(each["folder"]).name for each in typed("list", "--json", *flags)]

    oldest = typed("list", "--json")[-1]
    assert (oldest["states"], oldest["best"]["value"]) == ({"finished": 4}, 1)
    assert "seed=0,1" in oldest["command"]
    assert (names("--older-than=7d"), names("--state", "FAILED,lost")) == (["a"], ["c"])
    assert sorted(names("--newer-than", "1h")) == ["b", "c"]
    assert names("outputs/team") == ["b"]
    assert "outputs/team/b" in typed("list")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda: edit_record("a", format_version=9), "has format version 9"),
        (lambda: edit_record("a", later_commands=None), "is damaged"),
        (lambda: Path("outputs/a/experiment.json").write_text("{"), "is damaged"),
        (lambda: Path("outputs/a/experiment.json").unlink(), "is damaged"),
        (lambda: next(Path("outputs/a").glob("runs/*/origin.json")).unlink(), "cannot be read"),
    ],
)
def test_an_unreadable_experiment_hides_no_other(two, typed, damage, said):
    damage()
    (listed,) = typed("list", "--state=unreadable", "--json")
    assert said in listed["problem"] and len(typed("list", "--json")) == 2
    assert len(typed("results", "outputs", "--json")) == 2
    assert said in typed("results", "outputs")


def test_seeds_from_two_experiments_are_averaged_once_each(two, typed):
    records = typed("results", "outputs/a", "outputs/team/b", "outputs/team/../a", "--json")
    assert len(records) == 6 and records[0]["settings"] == {"seed": 0, "task.args.rate": 0.01}
    assert records[0]["over_seeds"] == {"seeds": 3, "mean": 2, "std": 1}


def test_runs_of_other_code_are_never_averaged(two, typed):
    ended_runs(
        "c", *script("edited = 1", "task.args.rate=0.01", "task.args.tag=x", "seed=7"), **LOSS
    )
    groups = typed("results", "outputs", "--group-by", "task.args.tag", "--json")
    assert [(x["settings"]["version"], x["mean"]) for x in groups] == [
        ("1", statistics.mean([1, 2, 3, 10, 11])),
        ("2", 8),
    ]
    assert "version 2 differs from version 1 in script.py" in typed("results", "outputs")


def test_a_key_that_only_a_file_changed_is_shown(two, typed):
    words = "task.args.rate=5", "task.args.tag=x", "task.args.extra=1", "optimizer=sgd"
    ended_runs("c", *script("", *words), **LOSS)
    settings = typed("results", "outputs", "--json")[-1]["settings"]
    assert settings == {"optimizer": "sgd", "seed": 0, "task.args.rate": 5, "task.args.extra": 1}


@pytest.mark.parametrize(
    ("conditions", "losses"),
    [
        (["task.args.rate=1e-1"], [10, 11]),
        (["task.args.rate < 0.05", "seed!=1"], [1, 3]),
        (["seed=0,2"], [1, 3, 10]),
        (["loss>=10", "state=finished", "optimizer=adamw", "task.args.tag='x'"], [10, 11]),
        (["task.args.tag=y"], []),
    ],
)
def test_where(two, typed, conditions, losses):
    found = typed("results", "outputs", "--json", *(f"--where={each}" for each in conditions))
    assert [each["metrics"]["loss"] for each in found] == losses


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--where=rate=1", "did you mean task.args.rate?"),
        ("--where=task.args.rte=1", "did you mean task.args.rate?"),
        ("--group-by=sed", "did you mean seed?"),
        ("--where=seed", "put it in quotes"),
        ("--where=seed<x", "compares numbers"),
    ],
)
def test_a_bad_condition_is_refused(two, typed, flag, said):
    assert said in typed("results", "outputs", flag, status=2)


def test_a_table_leaves_out_what_the_filter_has_made_alike(two, typed):
    heading = typed("results", "outputs/a", "--where", "seed=0").split("state")[0]
    assert heading.split() == ["task.args.rate"]


def test_diff_shows_config_code_inputs_and_packages(typed):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("data.txt").write_text("one")
    words = script("print('old')", "task.args.data=data.txt", "task.args.api_key=hunter2hunter2")
    subprocess.run(["git", "add", "script.py"], check=True)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    subprocess.run(["git", *identity, "commit", "-qm", "first"], check=True)
    launcher(*words, "name=a", "task.args.rate=0.1")
    assert typed("diff", "outputs/a", "outputs/a").count("the same") == 4
    Path("data.txt").write_text("two")
    launcher(*words, *script("print('new')"), "name=b", "task.args.rate=0.10000001")
    edit_record("a", packages={"/env": ["numpy-1.0"]})

    (found,) = typed("diff", "outputs/a", "outputs/b", "--json")
    assert found["config"] == {"name": ["a", "b"], "task.args.rate": [0.1, 0.10000001]}
    assert (list(found["inputs"]), found["packages"]["numpy"][0]) == (["data.txt"], "1.0")
    text = typed("diff", "outputs/a", "outputs/b")
    assert "-print('old')\n+print('new')" in text and "0.10000001" in text
    shutil.rmtree(".git")
    assert "script.py: is not shown" in typed("diff", "outputs/a", "outputs/b")


def test_diff_needs_single_runs(two, typed):
    assert "has 4 runs; name one" in typed("diff", "outputs/a", "outputs/a", status=2)


def test_diff_prints_no_secret_that_only_an_earlier_version_of_a_file_held(typed):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("go.sh").write_text("export HF_TOKEN=hunter2hunter2\n")
    subprocess.run(["git", "add", "go.sh"], check=True)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    subprocess.run(["git", *identity, "commit", "-qm", "first"], check=True)
    words = "task=script", "task.command=[sh,go.sh]", "log.tensorboard=false"
    launcher(*words, "name=a")
    Path("go.sh").write_text("true\n")
    launcher(*words, "name=b")
    text = typed("diff", "outputs/a", "outputs/b")
    assert "hunter2" not in text and "go.sh: is not shown" in text


@pytest.mark.parametrize(
    ("condition", "count"), [("folder=outputs/a/", 4), ("folder!=outputs/a", 2)]
)
def test_a_folder_in_a_condition_may_be_relative(two, typed, condition, count):
    assert len(typed("results", "outputs", "--json", "--where", condition)) == count


def test_an_apps_own_key_named_version_is_kept_apart_from_the_codes(typed):
    Path("config.yaml").write_text("version: 1\n")
    for name, factor in ("a", 1), ("b", 10):
        Path("app.py").write_text(
            f"import hydra\nhydra.main('.', 'config', '1.3')(lambda c: {factor} * c.version)()\n"
        )
        launcher("-m", f"name={name}", "--", sys.executable, "app.py", "version=3,4")
    records = typed("results", "outputs", "--json")
    assert len({repr(each["settings"]) for each in records}) == 4
    groups = typed("results", "outputs", "--json", "--group-by=version")
    assert sorted(each["mean"] for each in groups) == [3, 4, 30, 40]


def test_a_hydra_app_does_not_have_the_trainers_keys(two, typed):
    Path("config.yaml").write_text("optimizer: {name: sgd}\n")
    Path("app.py").write_text("import hydra\nhydra.main('.', 'config', '1.3')(lambda c: 1)()\n")
    launcher("name=app", "--", sys.executable, "app.py")
    for condition, count in ("optimizer=adamw", 6), ("seed=0", 2), ("optimizer.name=sgd", 1):
        assert len(typed("results", "outputs", "--json", "--where", condition)) == count
    (record,) = typed("results", "outputs", "--json", "--where=task=hydra_app")
    assert record["settings"]["seed"] is None
