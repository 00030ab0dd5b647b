"""Which run is called best, and what `clean` deletes. The runs are made up, not trained."""

import json
from pathlib import Path

import pytest

from launcher.cli import clean, report, results
from launcher.cli.stock_hydra import _refuse_other_direction
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.ranking import choose_ranking, default_objective
from launcher.experiment.results import read_results
from launcher.experiment.run import RunFolder
from launcher.report.runs import as_numbers
from tests.helpers import LINE, frozen_run, plan, runs_of, script


def finished(words, *curves):
    """A run for each curve: its lines of metrics by steps done. The trainer's are all saved."""
    seeds = "seed=" + ",".join(map(str, range(len(curves))))
    frozen_run(*words, seeds).path.parents[1].rename("outputs/x")
    for run, curve in zip(runs_of("x"), curves, strict=True):
        lines = [{"step": done - 1, **line} for done, line in curve.items()]
        run.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        for done in curve if "task=line" in words else ():
            save(run, done)
        with run.take() as writer:
            writer.update(state="finished", steps_done=max(curve), metrics=lines[-1])
    return runs_of("x")


def save(run: RunFolder, done, best=None):
    (run.checkpoint(done) / "state/d").mkdir(parents=True, exist_ok=True)
    (run.checkpoint(done) / "state/d/0").write_text("arrays")
    manifest = {"host_state": {"best": {"steps_done": best}}}
    (run.checkpoint(done) / "checkpoint.json").write_text(json.dumps(manifest))


def scripted(names, *words):
    """Run 0 reports 0.1 for every name, and run 1 reports 0.9."""
    curves = ({1: dict.fromkeys(names.split(), value)} for value in (0.1, 0.9))
    return read_results(finished(script("", *words), *curves))


@pytest.mark.parametrize(
    ("names", "words", "metric", "best"),
    [
        ("epoch lr time val_mse", "", "val_mse", 0),
        ("Loss/train Loss/val Accuracy/val", "", "Loss/val", 0),
        ("train_loss valAcc val_widgets samples_per_second", "", "valAcc", 1),
        ("global_step WER", "", "WER", 0),
        ("loss accuracy", "", "loss", 0),
        ("loss val_gain", "eval.metric=gain eval.goal=max", "val_gain", 1),
        ("val_mse", "eval.goal=max", "val_mse", 0),
        ("widgets", "eval.goal=max", "widgets", None),
        ("val_widgets train_loss", "", "val_widgets", None),
        ("val_mse val_r2", "", "val_mse", None),
        ("epoch learning_rate step_time", "", "loss", None),
        ("loss", "eval.metric=accuracy", "accuracy", None),
    ],
)
def test_a_scripts_metric_and_its_direction_are_no_guess(names, words, metric, best):
    found = scripted(names, *words.split())
    ranking = choose_ranking(found, None, None)
    assert (ranking.metric, ranking.best(found)) == (metric, None if best is None else found[best])


def test_unranked_runs_have_no_best_until_a_goal_is_given(capsys):
    scripted("widgets")
    results.main(["outputs/x"])
    report.main(["outputs/x"])
    page = Path("outputs/x/report.html").read_text().partition("<script")[0]
    for text in capsys.readouterr().out, page:
        assert "unranked" in text and "highest" not in text and "lowest" not in text
    for command in results, clean:
        with pytest.raises(InputError, match=r"--top: needs ranked runs.*--goal"):
            command.main(["outputs/x", "--top", "1"])
    results.main(["outputs/x", "--goal", "max", "--top", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["metrics"]["widgets"] == 0.9


@pytest.mark.parametrize(
    ("settings", "drawn"),
    [([0.05, "0.10"], [0.05, 0.1]), ([3.1, "3.10"], None), (["a", None], None), ([True, 2], None)],
)
def test_a_setting_that_kept_its_text_is_drawn_as_its_number(settings, drawn):
    assert as_numbers(settings) == drawn


def test_runs_that_declare_opposite_goals_are_unranked():
    run = frozen_run(*script("", "eval.metric=gain", "eval.goal=min,max"))
    found = read_results(Experiment(run.path.parents[1]).runs())
    assert choose_ranking(found, None, None).goal is None


@pytest.mark.parametrize(
    ("words", "goal"),
    [
        ("search.objective=accuracy", "max"),
        ("search.objective=val_wer eval={metric:gain,goal:max}", "min"),
        ("search.objective=accuracy search.goal=min", "min"),
        ("eval.metric=f1", "max"),
    ],
)
def test_a_search_goes_in_the_objectives_direction(words, goal):
    config = plan(*script("", "search.trials=2", *words.split())).config.to_values()
    assert default_objective(config, ()).goal == goal


def test_clean_keeps_the_best_run_and_says_what_it_goes_by(capsys):
    curves = ({5: {"eval_loss": 1.0, "eval_mae": mae}} for mae in (0.9, 0.1))
    runs = finished(LINE[2:], *curves)
    clean.main(["outputs/x", "--top", "1", "--sort", "eval_mae", "--yes"])
    assert [run.saved_steps() for run in runs] == [[], [5]]
    assert "the lowest eval_mae" in capsys.readouterr().out


def test_clean_never_goes_by_a_training_batch():
    curve = {5: {"loss": 0.1}, 10: {"loss": 0.9}}
    runs = finished(LINE[2:], curve, curve)
    with pytest.raises(InputError, match="would go by loss"):
        clean.main(["outputs/x", "--top", "1", "--yes"])
    assert [run.saved_steps() for run in runs] == [[5, 10], [5, 10]]
    clean.main(["outputs/x", "--sort", "loss", "--yes"])
    assert [run.saved_steps() for run in runs] == [[10], [10]]


@pytest.mark.parametrize(("keeps_best", "kept"), [("false", [10, 15]), ("true", [5, 10])])
def test_clean_keeps_the_result_whatever_it_sorts_by(keeps_best, kept):
    scores = zip((5, 10, 15), (0.1, 0.5, 0.9), (0.2, 0.8, 0.5), strict=True)
    curve = {done: {"eval_loss": loss, "eval_f1": f1} for done, loss, f1 in scores}
    run, _ = finished((*LINE[2:], f"checkpoint.keep_best={keeps_best}"), curve, curve)
    save(run, 15, best=5)
    clean.main(["outputs/x", "--sort", "eval_f1", "--yes"])
    assert run.saved_steps() == kept


def test_clean_does_not_keep_a_checkpoint_without_arrays_in_place_of_a_whole_one():
    curve = {5: {"eval_loss": 0.9}, 10: {"eval_loss": 0.1}}
    run, _ = finished(LINE[2:], curve, curve)
    (run.checkpoint(10) / "state/d/0").unlink()
    clean.main(["outputs/x", "--yes"])
    assert run.saved_steps() == [5]


def test_clean_spares_a_run_that_was_never_scored():
    runs = finished(LINE[2:], *({5: x} for x in ({"eval_loss": 1}, {"eval_loss": 2}, {"loss": 0})))
    clean.main(["outputs/x", "--top", "1", "--yes"])
    assert [run.saved_steps() for run in runs] == [[5], [], [5]]


def test_a_hydra_sweeper_may_not_optimise_backwards():
    config = plan(*script("", "eval.metric=accuracy")).config.to_values()
    _refuse_other_direction("maximize", config)
    with pytest.raises(InputError, match="best accuracy is the highest"):
        _refuse_other_direction("minimize", config)
