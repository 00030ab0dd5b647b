"""`${best:...}`, and runs that wait for an experiment. tests/clusters has them on a real Slurm."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from launcher.apps.protocol import plan_stored
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.results import read_results
from launcher.launch.points import planner_of
from launcher.launch.resuming import Changes, amended_point, matched_with_runs
from launcher.launch.waiting import settled
from launcher.workers.requests import Train
from tests.helpers import (
    SMALL_BERT,
    asked,
    ended_runs,
    frozen_run,
    launcher,
    only_run,
    plan,
    problems,
    runs_of,
    script,
)

AFTER = "cluster=slurm", "cluster.after=outputs/x"


@pytest.fixture
def runs():
    words = script("", "task.args.n=1,2,3")
    return ended_runs("x", *words, loss=lambda n, **_: abs(n - 2), widgets=lambda n, **_: n)


def set_state(run, **changes):
    with run.take() as writer:
        writer.update(**changes)


def at_work():
    return Experiment(Path("outputs/x").absolute()).launcher_lease()


def start(run):
    return settled(Train(plan_stored(run.config()), run.provenance().origin, run))


def test_the_best_run_is_chosen_recorded_and_named_in_the_command(runs):
    words = "task.args.a=${best:outputs/x}/model.pt", "task.args.b=${best:outputs/x,widgets,max}"
    run = frozen_run(*script("", *words))
    assert run.config().task.args == {"a": f"{runs[1].path}/model.pt", "b": str(runs[2].path)}
    assert run.provenance().chosen["${best:outputs/x}"] == str(runs[1].path)
    assert "with the lowest loss (0) of 3 finished runs" in run.status().notes[0]
    again = [word for word in shlex.split(read_results([run])[0].command()) if "=" in word]
    set_state(runs[1], state="failed")
    assert plan(*again).config == run.config()


def test_a_folder_with_a_space_stays_one_word_of_a_command(runs):
    Path("outputs/x").rename("outputs/a b")
    command = plan("task=script", "task.command='ls ${best:outputs/a b}'").config.task.command
    assert command == ("ls", str(Path("outputs/a b/runs", runs[1].path.name).absolute()))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("outputs/x,widgets", "it is not known whether more widgets is better or worse"),
        ("outputs/x,widget,max", "did you mean widgets?"),
        ("outputs/x,widgets,up", "should be ${best:FOLDER}"),
        ("outputs/y", "is no experiment or run"),
    ],
)
def test_the_best_is_never_a_guess(runs, arguments, said):
    assert said in problems(*script("", f"task.args.a=${{best:{arguments}}}"))[0]


def test_an_experiment_that_is_at_work_or_has_no_finished_run_has_no_best(runs):
    words = script("", "task.args.a=${best:outputs/x}")
    with at_work():
        assert "add cluster.after=outputs/x" in problems(*words)[0]
    for run in runs:
        set_state(run, state="failed")
    assert "none of its 3 runs has finished" in problems(*words)[0]


def test_a_waiting_run_takes_the_model_of_the_run_that_wins():
    first = frozen_run(*SMALL_BERT, "task.model.num_layers=1,3").path.parents[1].rename("outputs/x")
    _, deep = Experiment(first.absolute()).runs()
    words = "task=mrpc", "task.init_from=${best:outputs/x}", "task.train_files=pairs/*.tsv", *AFTER
    words += ("task.sequence_length=16",)
    with at_work():
        run = frozen_run(*words)
        assert "pairs/*.tsv: is not there yet" in plan(*words).context.warnings[0]
    assert run.config().task.model.num_layers == 1  # of the run that it was checked with

    assert start(run) is None and "no run has finished" in run.status().reason
    set_state(deep, state="finished", metrics={"eval_loss": 1.0})
    set_state(run, state="pending")
    assert start(run) is None and "pairs/*.tsv: no file is at" in run.status().reason

    Path("pairs").mkdir()
    (file := Path("pairs/a.tsv").absolute()).write_text("text")
    waiting = asked(*words).planned.points
    assert matched_with_runs(Experiment(run.path.parents[1]), waiting)[0].earlier == run
    set_state(run, state="pending")
    request = start(run)
    assert request, run.status().reason
    task = request.config.task
    assert (task.init_from, task.model.num_layers) == (str(deep.path), 3)
    assert task == run.config().task and task.train_files == (str(file),)
    experiment = Experiment(run.path.parents[1])
    assert experiment.record()["files"][str(file)]["bytes"] == 4
    # The same command now names the chosen run, and still finds this one.
    assert matched_with_runs(experiment, asked(*words).planned.points)[0].earlier == run


def test_a_waiting_point_is_checked_against_the_first_stages_config():
    frozen_run(*SMALL_BERT).path.parents[1].rename("outputs/x")
    words = "task=mrpc", "task.init_from=${best:outputs/x}", "task.sequence_length=64", *AFTER
    with at_work(), pytest.raises(InputError, match="max_positions=16"):
        plan(*words)


def test_a_hydra_app_gets_the_best_run(runs):
    Path("config.yaml").write_text("a: null\nb: ${best:outputs/x,widgets,max}/${now:%Y}\n")
    Path("app.py").write_text(
        "import hydra, json\n"
        "@hydra.main('.', 'config', '1.3')\n"
        "def main(config):\n"
        "    json.dump([config.a, config.b[:-5]], open('got.json', 'w'))\n"
        "main()\n"
    )
    launcher("name=y", "--", sys.executable, "app.py", "a=${best:outputs/x}")
    assert json.loads(Path("got.json").read_text()) == [str(each.path) for each in runs[1:]]
    assert str(runs[1].path) in read_results([only_run("y")])[0].command()


def test_a_resumed_search_keeps_the_run_that_its_first_trials_started_from(runs):
    words = "name=y", "task.args.a=${best:outputs/x}", "task.args.b=interval(0,1)"
    launcher("-m", *script("report(step=0, loss=1)", *words, "search.trials=1"))
    set_state(runs[0], metrics={"loss": -1})
    launcher("resume", "outputs/y", "search.trials=2")
    assert [run.config().task.args["a"] for run in runs_of("y")] == [str(runs[1].path)] * 2


def test_a_run_that_has_chosen_does_not_stand_for_a_choice_that_is_still_open(runs):
    words = script("", "task.args.a=${best:outputs/x}", *AFTER)
    with at_work():
        run = frozen_run(*words)
        experiment = Experiment(run.path.parents[1])
        assert matched_with_runs(experiment, asked(*words).planned.points)[0].earlier == run
    assert start(run)
    with at_work(), pytest.raises(InputError, match=f"has started from .*{runs[1].path.name}"):
        matched_with_runs(experiment, asked(*words).planned.points)


def amended(run, *overrides):
    return amended_point(planner_of(run.provenance().origin), run, Changes(overrides, adopt=True))


def test_a_resume_keeps_the_chosen_run_and_records_a_new_choice(runs):
    run = frozen_run(*script("", "task.args.a=${best:outputs/x}"))
    set_state(runs[0], metrics={"loss": -1})
    point = amended(run, "task.args.b=${best:outputs/x,widgets,max}")
    assert point.config.task.args == {"a": str(runs[1].path), "b": str(runs[2].path)}
    assert [*point.provenance.chosen.values()] == [str(runs[1].path), str(runs[2].path)]
