"""A result belongs to one version of code and data."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from launcher.cli.main import run
from tests.helpers import (
    LINE,
    assert_same_bits,
    only_run,
    runs_of,
    saved_arrays,
    script,
    started,
    wait_for,
    write_files,
)

READER = "import model\nreport(loss=model.FACTOR * float(open(args['data']).read()))"


@pytest.fixture
def go(capfd):
    """The command in this process, which starts faster. Returns all that it has printed."""

    def command(*words, status=0):
        actual = run([*map(str, words)])
        shown = "".join(capfd.readouterr())
        assert actual == status, shown
        return shown

    return command


@pytest.fixture
def results(go):
    def read(name="x"):
        return [
            json.loads(line) for line in go("results", f"outputs/{name}", "--json").splitlines()
        ]

    return read


def losses(records):
    return sorted(record["metrics"].get("loss") or 0 for record in records)


@pytest.mark.parametrize(
    "start", ["{python} script.py", "{python} -m script", "bash run.sh", "./run.sh"]
)
def test_a_local_sweep_runs_its_snapshot_and_starts_where_it_was_launched(
    go, results, monkeypatch, start
):
    code = """
    rate = float(open(args["config"]).read())
    open("started", "a").write("x")
    for name in os.environ["EDITED"].split():  # as the user might, while the first point runs
        open(name, "w").write("raise SystemExit(9)")
    import model
    report(loss=model.FACTOR * rate)
    """
    monkeypatch.setenv("EDITED", "script.py model.py a.yaml")
    words = script(code, f"task.command='{start.format(python=sys.executable)}'")
    write_files({"model.py": "FACTOR = 2", "a.yaml": "3"})
    write_files({"run.sh": f'#!/bin/sh\nexec {sys.executable} script.py "$@"'})
    Path("run.sh").chmod(0o755)
    go("-m", *words, "task.args.config=a.yaml", "seed=0,1", "name=x")
    assert losses(results()) == [6, 6]
    assert Path("started").read_text() == "xx"


def test_a_traceback_names_the_users_own_file(go):
    write_files({"model.py": "def f(): 1 / 0"})
    go("-m", *script("import model\nmodel.f()"), "seed=0,1", "name=x", status=1)
    log = runs_of("x")[0].log_file.read_text()
    assert f'File "{Path.cwd()}/script.py"' in log
    assert f'File "{Path.cwd()}/model.py", line 1' in log


@pytest.mark.parametrize("name", ["y.txt", "sets/z.txt", "settings.ini"])
def test_an_input_that_changes_mid_sweep_fails_the_points_that_would_read_it(go, results, name):
    write_files({"y.txt": "1", "sets/z.txt": "1", "settings.ini": "1"})
    code = "open('settings.ini'); report(loss=1); open(os.environ['EDITED'], 'w').write('2')"
    words = ("-m", *script(code), "task.args.a=y.txt", "task.args.b=sets", "seed=0,1", "name=x")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDITED", name)
        assert f"{name.partition('/')[0]} has changed since the launch" in go(*words, status=1)
        states = [(each["state"], each["settings"]["version"]) for each in results()]
        assert states == [("finished", "1?"), ("failed", "1")]
        if name != "settings.ini":  # that counts as code, which a failed run may take
            go("resume", "outputs/x", "--failed", status=2)
        go("resume", "outputs/x", "--failed", f"ignore_changes=[{name.partition('/')[0]}]")


@pytest.mark.parametrize("name", ["model.py", "data/y.txt"])
def test_what_a_wrapper_reads_in_place_is_never_mixed(go, results, monkeypatch, name):
    code = "import model; report(loss=1); open(os.environ['EDITED'], 'a').write('0')"
    words = ("-m", *script(code, "task.command='sh run.sh'"), "name=x")
    wrapper = f"PYTHONPATH=. {sys.executable} script.py --data=data/y.txt"
    write_files({"model.py": "FACTOR = 1", "data/y.txt": "1", "run.sh": wrapper})
    monkeypatch.setenv("EDITED", name)
    assert f"{name} has changed since the launch" in go(*words, "seed=0,1", status=1)
    assert [each["state"] for each in results()] == ["finished", "failed"]
    assert f"{name}: has changed" in go(*words, "seed=2,3", status=2)
    if name != "model.py":
        assert f"{name}: has changed" in go("resume", "outputs/x", "--failed", status=2)


def test_what_a_script_writes_is_no_input(go):
    write_files({"old.csv": ""})
    code = "for name in args.values(): open(name, 'a').write('x')"
    words = ("-m", *script(code), "task.args.out=old.csv", "task.args.model=new.bin", "name=x")
    go(*words, "seed=0,1")
    go(*words, "seed=2,3")
    assert Path("new.bin").read_text() == "xxxx"


def test_versions_are_refused_adopted_marked_never_averaged_and_restarted(go, results):
    write_files({"model.py": "FACTOR = 1", "y.csv": "10", "plot.py": ""})
    words = ("-m", *script(READER), "task.args.data=y.csv", "name=x")
    go(*words, "seed=0,1")
    write_files({"plot.py": "# no part of the runs", "y.csv": "10"})
    assert "Nothing is left" in go(*words, "seed=0,1")
    write_files({"y.csv": "4"})
    assert "y.csv: has changed" in go(*words, "seed=0,1", status=2)
    write_files({"y.csv": "10", "model.py": "FACTOR = 0.5"})
    assert "model.py: has changed" in go(*words, "seed=range(4)", status=2)

    assert "version 2 was adopted after a change to" in go(*words, "seed=range(4)", "--adopt")
    means = {(x["settings"]["version"], *x["over_seeds"].values()) for x in results()}
    assert means == {("1", 2, 10, 0), ("2", 2, 5, 0)}

    go(*words, "seed=0,1", "--restart")
    assert {(*x["settings"], x["over_seeds"]["seeds"]) for x in results()} == {("seed", 4)}
    assert losses(results()) == [5] * 4
    old = sorted(Path("outputs/x/set-aside").iterdir())
    assert [losses(results(f"x/set-aside/{each.name}")) for each in old] == [[10], [10]]
    assert "set aside" in go("resume", old[0], status=2)


def test_runs_from_before_and_after_an_edit_to_a_config_file_are_not_averaged(go, results):
    words = ("-m", "-cd", "conf", *script("report(loss=float(args['depth']))"), "experiment=e")
    for depth, seeds in (2, "0,1"), (3, "2,3"):
        recipe = f"task: {{args: {{depth: {depth}, seed: '${{seed}}'}}}}"
        write_files({"conf/experiment/e.yaml": recipe})
        go(*words, f"seed={seeds}", "name=x")
    means = {(x["settings"]["task.args.depth"], x["over_seeds"]["mean"]) for x in results()}
    assert means == {(2, 2), (3, 3)}


def test_an_optional_config_file_that_appears_is_a_change_and_a_new_option_is_none(go, results):
    words = ("-m", *script("config_path = 'app'\nreport(loss=1)"), "name=x")
    write_files({"app/config.yaml": "defaults:\n  - optional local: default"})
    go(*words, "seed=0")
    write_files({"app/model/new.yaml": "a: 1"})
    go(*words, "seed=1")
    write_files({"app/local/default.yaml": "a: 2"})
    assert "default.yaml: has changed" in go(*words, "seed=2", status=2)
    go(*words, "seed=2", "--adopt")
    assert sorted(each["settings"]["version"] for each in results()) == ["1", "1", "2"]


def test_a_run_that_saved_nothing_takes_edited_code(go, results):
    words = ("-m", "task.args.x=0,1", "name=x")
    go(*script("report(step=7, old=1); 1 / 0"), *words, status=1)
    go(*script("report(loss=1 / int(args['x']))"), *words, "--failed", status=1)
    script("report(loss=5)")
    go("resume", "outputs/x", "--failed")
    assert [(x["metrics"], x["settings"]["version"]) for x in results()] == [
        ({"step": 0, "loss": 1}, "2"),
        ({"step": 0, "loss": 5}, "3"),
    ]


def test_a_resume_keeps_to_the_snapshot_unless_it_adopts(go, results):
    go("-m", *script("report(loss=1)"), "seed=0,1", "name=x")
    script("report(loss=2)")
    assert "keep to their snapshot" in go("resume", "outputs/x", "train.steps=600")
    assert losses(results()) == [1, 1]
    go("resume", runs_of("x")[0].path, "train.steps=700", "--adopt")
    assert [(x["metrics"]["loss"], x["settings"]["version"]) for x in results()] == [
        (1, "1"),
        (2, "1+2"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("transfer", [shutil.move, lambda a, b: shutil.copytree(a, b, True)])
def test_a_copied_or_moved_project_goes_on_with_its_own_files(go, results, monkeypatch, transfer):
    Path("a").mkdir()
    monkeypatch.chdir("a")
    write_files({"model.py": "FACTOR = 1", "y.csv": "10"})
    code = READER + "\nopen('trace', 'a').write(os.path.realpath(f'{__file__}/../y.csv')[-7:])"
    words = ("-m", *script(code), "seed=0,1", "name=x")
    go(*words, f"task.args.data={Path.cwd()}/y.csv")
    monkeypatch.chdir("..")
    transfer("a", "b")
    go("resume", "b/outputs/x", "train.steps=600")
    monkeypatch.chdir("b")
    assert Path("trace").read_text() == "a/y.csv" * 2 + "b/y.csv" * 2
    assert "Nothing is left" in go(*words, f"task.args.data={Path.cwd()}/y.csv")
    write_files({"y.csv": "4"})
    go("resume", "outputs/x", "train.steps=700", "--adopt")
    assert losses(results()) == [4, 4]
    assert not results()[0]["command"].startswith("cd")


COUNTER = """
saved = os.environ["LAUNCHER_CHECKPOINT_DIR"] + "/ends"
open(saved, "a").write(args["epochs"] + " ")
"""


def ends(name):
    return (only_run(name).path / "checkpoints/ends").read_text().split()


def test_a_new_length_reaches_the_arguments_that_follow_it(go):
    follower = ("task.args.epochs=${train.steps}", "task.args.at=${now:%S.%f}")
    go(*script(COUNTER), *follower, "train.steps=10", "name=x")
    go("resume", "outputs/x", "train.steps=20")
    go("resume", "outputs/x", "train.steps=30")
    assert ends("x") == ["10", "20", "30"]


def test_a_scripts_arguments_change_under_adopt_and_its_command_repeats_that(go, results):
    go(*script(COUNTER), "task.args.epochs=2", "name=x")
    assert "add --adopt" in go("resume", "outputs/x", "task.args.epochs=5", status=2)
    go("resume", "outputs/x", "task.args.epochs=5", "--adopt")
    go(*shlex.split(results()[0]["command"])[1:], "name=y")
    assert ends("x") == ends("y") == ["2", "5"]


@pytest.mark.slow
def test_the_command_of_a_lengthened_run_gives_the_same_weights(go, results):
    quick = (*LINE, "export=false", "schedule.warmup_steps=${train.steps}")
    go(*quick, "train.steps=6", "name=x", "--resume-at", "4", "train.steps=8")
    assert runs_of("x")[0].status().attempts == 2
    go("resume", "outputs/x", "train.steps=10", "log.window=2")
    assert only_run("x").config().schedule.warmup_steps == 10
    words = shlex.split(results()[0]["command"])
    assert words[-6:] == [
        "--resume-at",
        "4",
        "train.steps=8",
        "--resume-at",
        "end",
        "train.steps=10",
    ]
    go(*words[1:], "name=y")
    assert_same_bits(saved_arrays(only_run("y")), saved_arrays(only_run("x")))


@pytest.mark.slow
def test_first_weights_and_data_folders_are_inputs(go):
    code = "import own_tasks\nclass T(own_tasks.Line):\n"
    code += "    def __init__(self, data_dir, **rest): super().__init__(**rest)\n"
    write_files({"mine.py": code, "sets/a.txt": "1"})
    quick = (*LINE, "export=false", "train.steps=2")
    go(*quick, "name=pre")
    words = (*quick, "task._target_=mine.T", "+task.data_dir=sets", "task.init_from=outputs/pre")
    go(*words, "name=x")
    go("resume", "outputs/pre", "train.steps=4")
    write_files({"sets/b.txt": "1"})
    refused = go(*words, "name=x", status=2)
    assert "outputs/pre: has changed" in refused
    assert "sets: has changed" in refused
    Path("sets/b.txt").unlink()
    shutil.rmtree("outputs/pre")
    go("resume", "outputs/x", "train.steps=4")


def test_deleting_a_live_experiment_ends_it_plainly_and_frees_its_name(go):
    code = "open('up', 'w')\nwhile not os.path.exists('go'): report(loss=1); time.sleep(0.05)"
    words = ("-m", *script(code), "seed=0,1", "name=x")
    with started(*words) as process:
        wait_for(Path("up").exists)
        while Path("outputs/x").exists():
            shutil.rmtree("outputs/x", ignore_errors=True)
        shown = process.communicate(timeout=60)[0]
    assert process.returncode == 1
    assert shown.endswith("outputs/x: has been deleted, so its runs were stopped\n")
    assert "Traceback" not in shown
    Path("go").touch()
    go(*words)
