import json
from pathlib import Path

import pytest

from launcher import create_trial
from launcher.launch.resuming import Changes, amended_point
from tests.helpers import LINE, STACK, column, frozen_run, launcher, only_run, planner, train
from tests.trainer.runners.ipu.common import stand_in

NAN = (*STACK, "task.fault=log", "train.shuffle=false", "batch.global_size=8")


def findings(folder):
    return {each["rule"]: (each["step"], each["message"]) for each in folder.status().findings}


def test_a_nan_in_layer_2_stops_its_run_and_is_named():
    layout = ("execution_mode=pipeline", "batch.micro=4", "batch.device_iterations=4")
    folder = train(*NAN, *layout, "debug=health", "checkpoint.every_steps=4")
    assert (folder.status().state, folder.saved_steps()) == ("failed", [4])
    assert "step 5" in folder.status().reason
    assert "is not finite is layers.2_output_1 (" in folder.status().reason
    trial = create_trial(folder.path)
    assert trial.tensor("layers.1_output_1").reduction_value(5, "l2", "TRAIN") > 0


@pytest.mark.slow
def test_float_checks_name_the_operation_and_the_report_shows_it():
    watching = ("debug=health", "debug.float_checks=true", "debug.every_steps=2")
    launcher(*LINE[:2], *NAN, *watching, "name=nan", status=1)
    reason = only_run("nan").status().reason
    assert "; log (" in reason and "own_tasks.py, line" in reason
    assert reason.endswith("in layers.2 made NaN")
    launcher("report", "outputs/nan")
    page = Path("outputs/nan/report.html").read_text()
    assert "layers.2_output_1" in page and "L2 norm of the gradients" in page


def test_rules_on_tensors_fire_once_and_name_the_tensor():
    gradients = [{"sound": [1.0], "dead": [0.0], "wild": [1.0]}] * 8
    task = {"start": {"sound": [9.0], "dead": [1.0], "wild": [1e-9]}, "gradients": gradients}
    words = [f"task.{k}={json.dumps(v).replace(chr(34), '')}" for k, v in task.items()]
    run = ("task=given_gradients", *words, "optimizer=sgd", "schedule=constant", "batch.micro=1")
    watching = ("debug=health", "debug.every_steps=2", "debug.rules.update_ratio.patience=1")
    folder = train(*run, "train.steps=8", *watching)
    assert (folder.status().state, len(folder.status().findings)) == ("finished", 4)
    found = findings(folder)
    assert found["vanishing_gradient"] == (2, "gradient/dead.weight has a mean absolute value of 0")
    assert found["all_zero"] == (2, "gradient/dead.weight is 100% zeros")
    assert found["unchanged"] == (4, "dead.weight is left as it was")
    assert found["update_ratio"][1].endswith("times its norm, and likewise 1 more")
    assert not findings(train(*run, "train.steps=8", *watching, "debug.ignore=[dead,wild]"))


def test_a_rule_stops_a_run_that_can_then_go_on():
    run = (*LINE[2:], "task.dropout=0", "schedule=piecewise", "schedule.table={0:0.05,16:0}")
    run += ("train.steps=48",)
    folder = train(*run, "debug.rules.loss_not_decreasing={action:stop,steps:8}")
    assert (folder.status().state, findings(folder)["loss_not_decreasing"][0]) == ("failed", 31)
    assert "loss_not_decreasing" in folder.status().reason
    assert column(train(*run, folder=folder), "step") == list(range(48))


def test_overfit_compares_the_held_out_loss_with_that_of_training():
    run = (*LINE[2:], "task.size=2", "batch.micro=2", "task.dropout=0", "schedule=constant")
    run += ("schedule.learning_rate=0.1", "train.steps=40", "eval.every_steps=10")
    folder = train(*run, "debug.rules.overfit={action:warn,ratio:20,patience:1}")
    means = [sum(column(folder, "loss")[n : n + 10]) / 10 for n in range(0, 40, 10)]
    is_above = [x > 21 * y for x, y in zip(column(folder, "eval_loss"), means, strict=True)]
    assert findings(folder)["overfit"][0] == 10 * is_above.index(True) + 9 > 9


def test_a_stall_is_reported():
    slow = ("batch.micro=2", "task.pause_seconds=1.5", "infeed.prefetch=0", "eval.max_examples=0")
    folder = train(
        "task=line", *slow, "train.steps=1", "debug.rules.stalled={action:warn,seconds:1}"
    )
    assert (folder.status().state, list(findings(folder))) == ("finished", ["stalled"])


def test_an_ipu_saves_its_weights_and_losses():
    run = (*LINE[2:], "task.dropout=0", "hardware=ipu_pod4", "train.steps=4")
    run += ("debug=health_ipu", "debug.every_steps=2")
    found, expected = (
        create_trial(train(*run, x).path) for x in (stand_in(), "hardware.simulate=true")
    )
    assert found.tensor_names() == expected.tensor_names()
    for name in found.tensor_names():
        norms = [trial.tensor(name).reductions("l2", "TRAIN") for trial in (found, expected)]
        assert norms[0] == pytest.approx(norms[1], 1e-4) and list(norms[0]) == [0, 2]


def test_a_loss_that_a_dynamic_scale_skips_gets_a_warning():
    poisoned = (*LINE[2:], "task.poison=3", "train.shuffle=false", "train.steps=3")
    scale = "schedule.loss_scale={dynamic:true,value:8}"
    folder = train(*poisoned, scale, "debug.rules.non_finite.action=stop")
    assert folder.status().state == "finished"
    assert findings(folder) == {"non_finite": (0, "the step was skipped: its loss is not finite")}
    blind = train(*poisoned, "debug.rules.non_finite={action:stop,only_nan:true}")
    assert "input/y (12.5% infinite)" in blind.status().reason


def test_a_resume_keeps_the_debuggers_keys_and_may_turn_a_tuned_rule_off():
    own = ("debug=health", "debug.every_steps=2", "debug.rules.overfit.ratio=3")
    run = frozen_run("task=line", *own)

    def resumed(*overrides):
        return amended_point(planner(), run, Changes(overrides)).config.debug

    assert (resumed("debug=full").every_steps, resumed("debug=full").hook.save_all) == (2, True)
    assert resumed("debug.every_steps=5").hook.save_interval == 5
    assert resumed("debug.rules.overfit.action=null").rules.overfit.action is None
    assert not resumed("debug=off").saves
