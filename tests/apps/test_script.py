import json
import signal
import sys
from pathlib import Path

import psutil
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from launcher.apps.script.command import script_command
from launcher.apps.script.settings import ScriptSettings
from tests.helpers import (
    ROOT,
    are_gone,
    column,
    launcher,
    lines,
    only_run,
    plan,
    problems,
    script,
    started,
    wait_for,
)

EXAMPLE = ("task=script", f"task.command=[{sys.executable},{ROOT}/examples/script/fit.py]")


def test_the_example_stops_and_resumes_exactly():
    words = (*EXAMPLE, "task.args.lr=0.01", "train.steps=200")
    assert "rank 0 of 1: slope 2." in launcher(*words, "name=unbroken").stdout
    with started(*words, "name=x", "task.args.pause=0.01") as process:
        run = only_run("x")
        wait_for(lambda: run.status().steps_done)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert (run.status().state, run.status().steps_done < 200) == ("cancelled", True)
    launcher("resume", "outputs/x")
    assert lines(run) == lines(only_run("unbroken"))
    assert column(run, "step") == list(range(200))


def test_arguments_become_flags_and_meet_no_shell():
    args = "task.args={lr:0.1,on:true,off:false,none:null,sizes:[1,2],model:{depth:3}}"
    assert script_command(plan("task=script", "task.command='a \"b c\"'", args).config.task) == [
        *("a", "b c", "--lr=0.1", "--on", "--sizes", "1", "2", "--model.depth=3")
    ]
    text = '$(touch hacked); `touch hacked` "x" -y'
    launcher(*script("print(json.dumps(args))", f"task.args.text='{text}'", "name=x"))
    assert json.loads(only_run("x").log_file.read_text()) == {"text": text}
    assert not Path("hacked").exists()


@settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(st.text("ab\\'\"${}, =日", max_size=8) | st.lists(st.integers() | st.just("1") | st.none()))
def test_a_hydra_program_reads_its_arguments_back(value):
    task = ScriptSettings(_target_="script", command=["x"], args={"key": value}, arg_style="hydra")
    parsed = OverridesParser.create().parse_override(script_command(task)[1]).value()
    assert OmegaConf.to_container(OmegaConf.create({"key": parsed}), resolve=True) == {"key": value}


@pytest.mark.parametrize("cluster", ["local", "mpi"])
def test_each_host_gets_its_rank_and_they_can_meet(cluster):
    code = """
    import socket
    place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        told = socket.create_server(place).accept()[0].recv(9)
        report(world=int(os.environ["WORLD_SIZE"]), other=int(told))
    else:
        while (line := socket.socket()).connect_ex(place):
            time.sleep(0.05)
        line.send(os.environ["RANK"].encode())
        report(ignored=1)
    """
    launcher(*script(code), "name=x", "hardware.hosts=2", f"cluster={cluster}")
    assert lines(only_run("x")) == [{"step": 0, "world": 2, "other": 1}]


def test_a_failed_rank_ends_the_others():
    code = "sys.exit(7) if os.environ['RANK'] == '1' else time.sleep(600)"
    shown = launcher(*script(code), "hardware.hosts=2", status=1).stdout
    assert "rank 1 of the script exited with status 7" in shown


def test_steps_that_are_redone_stand_once_and_bad_lines_are_named():
    code = """
    again = os.path.exists("ran")
    open("ran", "w")
    for step in range(2, 6) if again else range(4):
        abandoned = {"eval_loss": 0} if step == 3 and not again else {}
        report(step=float(step), loss=again + 0.5, phase="train", **abandoned)
    report(loss="high")
    report(step="last")
    sys.exit(not again)
    """
    shown = launcher(*script(code), "name=x", status=1).stdout
    assert "the metric loss was left out where it is 'high'" in shown
    assert "metrics line 6 was left out: its step is 'last'" in shown
    launcher("resume", "outputs/x")
    assert column(only_run("x"), "loss") == [0.5, 0.5, 1.5, 1.5, 1.5, 1.5]
    assert only_run("x").status().metrics == {"step": 5, "loss": 1.5}


def test_a_diverged_script_fails_and_the_rest_rank_by_their_held_out_loss():
    code = "report(epoch=1, val_loss=float(args['x']), **{args['name']: float('nan')})"
    sweep = ("-m", "--zip", "task.args.x=3,2,1", "task.args.name=a,a,loss")
    shown = launcher(*script(code), *sweep, "name=x", status=1).stdout
    assert "the last loss that it reported is not finite" in shown
    assert "task.args.x=2" in shown.partition("the lowest val_loss is from")[2]


def test_a_resume_leaves_swept_keys_alone_and_records_an_adoption():
    launcher("-m", *script("pass"), "train.steps=5,10", "name=x")
    assert "is swept" in launcher("resume", "outputs/x", "train.steps=20", status=2).stderr
    Path("script.py").write_text("print('changed')")
    assert "keep to their snapshot" in launcher("resume", "outputs/x").stderr
    launcher("resume", "outputs/x", "--adopt")
    assert not launcher("resume", "outputs/x").stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_that_a_stubborn_script_started_outlives_the_launcher(number):
    code = """
    import signal, subprocess
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"])
    report(loss=1)
    time.sleep(600)
    """
    with started(*script(code), "name=x", "task.grace_seconds=0.5") as process:
        wait_for(lambda: only_run("x").status().steps_done)
        family = psutil.Process(process.pid).children(recursive=True)
        assert "sleep" in [each.name() for each in family]
        process.send_signal(number)
        wait_for(lambda: are_gone(family), seconds=10)


def test_mistakes_are_found_before_the_start():
    assert "task.command=???" in problems("task=script")[0]
    assert "does nothing with task=script" in problems(*EXAMPLE, "task.frozen=[a]")[0]
    assert "no program pythno" in launcher("task=script", "task.command=pythno", status=2).stderr
    missing = f"task.command=[{sys.executable},-u,nope.py]"
    assert "no file nope.py" in launcher("task=script", missing, status=2).stderr
    assert not Path("outputs").exists()
