"""status, results, logs and clean."""

import csv
import io
import json
import statistics
from pathlib import Path

import pytest

from tests.helpers import LINE, column, launcher, runs_of, script, started, wait_for

TEXTS = ["=cmd()", "<script>alert(1)</script>", "[red]日本"]
CODE = """
loss = len(args["text"]) + int(args["n"]) ** 2
print("hello from", args["n"])
for step in range(3):
    report(step=step, loss=loss + 2 - step, accuracy=loss / 100)
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sweep"))
        texts = "task.args.text=" + ",".join(f"'{text}'" for text in TEXTS)
        launcher("-m", *script(CODE, texts, "seed=1,2,3", "task.args.n=${seed}"), "name=x")
        return Path("outputs/x").absolute()


def records(*words):
    return list(map(json.loads, launcher(*words, "--json").stdout.splitlines()))


def test_results_are_ranked_with_their_spread_over_seeds(sweep):
    best, *rest = records("results", sweep)
    assert (best["settings"], len(rest)) == ({"task.args.text": "=cmd()", "seed": 1}, 8)
    losses = [7, 10, 15]
    spread = {"seeds": 3, "mean": statistics.mean(losses), "std": statistics.stdev(losses)}
    assert best["over_seeds"] == pytest.approx(spread)

    (most_accurate,) = records("results", sweep, "--sort", "accuracy", "--top", "1")
    assert most_accurate["metrics"]["accuracy"] == 0.34
    assert "did you mean accuracy?" in launcher("results", sweep, "--sort=acuracy", status=2).stderr
    assert "[red]日本" in launcher("results", sweep).stdout


def test_csv_holds_no_formula(sweep):
    rows = list(csv.DictReader(io.StringIO(launcher("results", sweep, "--csv").stdout)))
    assert {row["task.args.text"] for row in rows} == {"'=cmd()", *TEXTS[1:]}
    assert [float(row["loss"]) for row in rows[:2]] == [7, 8]


def test_status_and_logs(sweep):
    assert {each["state"] for each in records("status", sweep)} == {"finished"}
    assert launcher("status", sweep).stdout.endswith("9 finished\n")
    assert launcher("logs", sweep).stdout.count("hello from 2") == 3
    assert launcher("logs", min(sweep.glob("runs/*seed_3*"))).stdout == "hello from 3\n"


def test_following_the_logs_ends_with_the_sweep():
    with started("-m", *script("time.sleep(1); print('done')"), "seed=1,2", "name=x"):
        wait_for(lambda: any(run.owner() for run in runs_of("x")))
        assert launcher("logs", "outputs/x", "--follow").stdout.count("done") == 2


@pytest.mark.slow
def test_clean_shows_what_goes_and_keeps_the_best():
    words = ("schedule=constant", "schedule.learning_rate=0.05,3", "train.steps=30")
    words += ("eval.every_steps=5", "checkpoint.every_steps=5", "checkpoint.keep_last=9")
    launcher("-m", *LINE, "name=x", *words)
    assert "Nothing was deleted" in launcher("clean", "outputs/x", input="y\n").stdout
    assert [len(run.saved_steps()) for run in runs_of("x")] == [6, 6]

    launcher("clean", "outputs/x", "--yes")
    for run in runs_of("x"):
        scores = column(run, "eval_loss")
        assert run.saved_steps() == sorted({5 + 5 * scores.index(min(scores)), 30})
    launcher("clean", "outputs/x", "--yes", "--top", "1")
    by_score = sorted(runs_of("x"), key=lambda run: run.status().metrics["eval_loss"])
    assert [bool(run.saved_steps()) for run in by_score] == [True, False]
