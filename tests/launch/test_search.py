import json
import shlex
from pathlib import Path

import pytest

from tests.helpers import LINE, launcher, runs_of, script, started, wait_for

pytestmark = pytest.mark.slow

BOWL = """
x = float(args["x"])
if x > 8: sys.exit(3)
time.sleep(float(os.environ.get("PAUSE", 0)))
report(step=0, loss=float("nan") if x < -8 else (x - 2) ** 2, gain=-((x + 3) ** 2))
"""
SPACE = ("task.args.x=interval(-10,10)", "-m")


def trials(name):
    return json.loads(Path("outputs", name, "search.json").read_text())["trials"]


def ranked(name):
    return list(
        map(json.loads, launcher("results", f"outputs/{name}", "--json").stdout.splitlines())
    )


def test_it_finds_the_minimum_past_failed_and_nan_trials():
    launcher(
        *script(BOWL, *SPACE), "name=x", "search.trials=30", "search.startup_trials=12", status=1
    )
    results = ranked("x")
    assert len(trials("x")) == len(results) == 30
    assert any(each["state"] == "failed" for each in results)
    assert any(each["metrics"].get("loss", 0) is None for each in results)
    assert abs(results[0]["settings"]["task.args.x"] - 2) < 0.5

    launcher(*shlex.split(results[0]["command"])[1:], "name=again")
    assert runs_of("again")[0].status().metrics["loss"] == results[0]["metrics"]["loss"]


def test_a_killed_search_resumes_to_exactly_its_budget_as_an_unbroken_one(monkeypatch):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/bowl.yaml").write_text(
        "search: {trials: 8, objective: gain, goal: max, startup_trials: 3}\n"
        "hydra: {sweeper: {params: {task.args.x: 'interval(-7,7)'}}}\n"
    )
    words = (*script(BOWL), "-m", "-cd", "mine", "experiment=bowl")
    launcher(*words, "name=unbroken")
    monkeypatch.setenv("PAUSE", "0.3")
    with started(*words, "name=x") as process:
        wait_for(lambda: len(runs_of("x")) == 5 and any(run.owner() for run in runs_of("x")))
        process.kill()
        wait_for(lambda: not any(run.owner() for run in runs_of("x")))
    assert "another name" in launcher(*words, "name=x", "task.args.x=1,2", status=2).stderr

    Path("mine/experiment/bowl.yaml").write_text("broken: [")
    launcher("resume", "outputs/x")
    assert trials("x") == trials("unbroken")
    assert [each["state"] for each in ranked("x")] == ["finished"] * 8
    assert ranked("x")[0]["metrics"]["gain"] == max(
        run.status().metrics["gain"] for run in runs_of("x")
    )
    launcher("resume", "outputs/x", "search.trials=9")
    assert len(runs_of("x")) == 9


def test_poor_trials_of_a_jax_task_are_pruned():
    words = (*LINE, "-m", "name=x", "schedule.learning_rate=tag(log,interval(1e-5,0.3))")
    words += (
        "search.trials=6",
        "search.prune=true",
        "search.startup_trials=2",
        "search.sampler=random",
    )
    launcher(*words, "train.steps=100", "eval.every_steps=10", "task.pause_seconds=0.001")
    results = ranked("x")
    pruned = [each for each in results if each["state"] == "pruned"]
    assert pruned
    for each in pruned:
        assert each["steps_done"] < 100
        assert "eval_loss at step" in each["reason"]
        assert each["metrics"]["eval_loss"] > results[0]["metrics"]["eval_loss"]


def test_a_mistyped_objective_ends_the_search_after_three_trials():
    words = (*script(BOWL), "-m", "task.args.x=range(5)", "name=x", "search.trials=7")
    shown = launcher(*words, "search.objective=losss", "search.goal=min", status=2).stderr
    assert ("did you mean loss?" in shown, len(trials("x"))) == (True, 3)
    launcher("resume", "outputs/x", "search.objective=loss")
    assert (len(trials("x")), [run.status().attempts for run in runs_of("x")]) == (7, [1] * 5)
