import json
import subprocess
import sys
from pathlib import Path

import yaml

from tests.helpers import LINE, launcher


def test_plan_imports_no_jax_and_writes_nothing():
    program = (
        "import sys; from launcher.cli.main import run; assert run(['plan']) == 0;"
        "assert not {'jax', 'numpy', 'launcher.tasks.protocol'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert not list(Path().iterdir())


def test_plan_draws_both_curves():
    shown = launcher("plan", "schedule.loss_scale.table={0:4,300:64}").stdout
    rate, scale = shown.split("learning rate: cosine")[1].split("loss scale")
    assert "0.001 │" in rate
    assert "64 │⠀" in scale


def test_plan_as_json():
    words = ("schedule=piecewise", "schedule.table={0:1e-4}", "optimizer=sgd", "batch.replicas=2")
    plan = json.loads(launcher("plan", "--json", *words).stdout)
    assert (plan["global_batch"], plan["devices_needed"]) == (32, 2)
    assert plan["stages"]["0"] == {
        "learning_rate": 1e-4,
        "rate_factor": 1,
        "momentum": 0.9,
        "dampening": 0,
    }


def test_help_lists_built_in_and_own_options():
    shown = launcher("--help", *LINE[:2]).stdout
    assert "adam, adamw, lamb, sgd" in shown
    assert "hydra_app, line, mrpc, overshoot, own, script, squad, stack" in " ".join(shown.split())


def test_cfg_job_prints_what_would_run():
    config = yaml.safe_load(
        launcher("--cfg", "job", "train.epochs=2", "log.window=${train.epochs}").stdout
    )
    assert (config["train"]["steps"], config["log"]["window"]) == (None, 2)
    assert config["output_dir"] == str(Path("outputs").absolute())


def test_bad_input_gives_status_2_and_no_folder():
    shown = launcher("+task.typo=1", "schedule.learning_rate=nan", status=2).stderr
    assert shown.startswith("launcher: 2 problems")
    assert "own_tasks.py" in launcher(*LINE, "task.fault=shape", status=2).stderr
    assert "no experiment" in launcher("resume", "nowhere", status=2).stderr
    assert not Path("outputs").exists()


def test_stock_hydra_reads_a_users_file_as_the_launcher_does():
    Path("conf/experiment").mkdir(parents=True)
    text = "defaults:\r\n  - override /optimizer: lamb\r\n"
    Path("conf/experiment/mine.yaml").write_text(text, encoding="utf-8-sig")
    shown = launcher("-cd", "conf", "experiment=mine", "--info", "defaults").stdout
    assert "optimizer/lamb" in shown


def test_hydras_own_flags_reach_hydra():
    assert "schedule/cosine" in launcher("--info", "defaults").stdout
    assert (
        "optimizer=sgd"
        in launcher("-sc", "query=bash", env={"COMP_LINE": "launcher optimizer=s"}).stdout
    )
