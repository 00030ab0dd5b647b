"""The real driver, under Python 3.8, with the stand-in for PopART."""

import ast
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from launcher.tasks.dropout import Dropout
from tests.helpers import (
    LINE,
    ROOT,
    SMALL_BERT,
    STACK,
    assert_same_bits,
    column,
    launcher,
    only_run,
    saved_arrays,
    train,
)
from tests.trainer.runners.ipu.common import TASKS, recorded_sessions, stand_in

pytestmark = pytest.mark.slow

RUN = ("train.steps=6", "task.generated_examples=80", "schedule=piecewise")
RUN += ("schedule.table={0:0.02,2:0.05,4:0.01}", "schedule.loss_scale.table={0:4,2:16}")
SCALED_PIPELINE = (
    *("hardware=ipu_pod4", "execution_mode=pipeline", "batch.micro=1", "batch.device_iterations=2"),
    "batch.accumulation=11",
    *("optimizer=sgd", "optimizer={weight_decay:0.1,dampening:0.5,velocity_scaling:8}"),
    "execution_mode={scale_learning_rate:true,scale_momentum:true}",
)
SIMULATED = "hardware.simulate=true"
ON_AN_IPU = (*LINE[2:], "hardware=ipu_pod4", "train.steps=4")


@pytest.fixture
def without_dropout(monkeypatch):
    """An IPU draws its own masks, and some rates have no key."""
    monkeypatch.setattr(Dropout, "__call__", lambda self, x, rate: x)


def assert_follows(folder, expected, tolerance=1e-4):
    assert folder.status().state == "finished", folder.status().reason
    for name in ("loss", "learning_rate", "loss_scale"):
        assert column(folder, name) == pytest.approx(column(expected, name), abs=tolerance), name
    assert column(folder, "eval_loss")[-1] == pytest.approx(
        column(expected, "eval_loss")[-1], abs=tolerance
    )
    arrays = saved_arrays(folder)
    assert arrays.keys() == saved_arrays(expected).keys()
    for name, array in saved_arrays(expected).items():
        np.testing.assert_allclose(arrays[name], array, 1e-3, tolerance, err_msg=name, strict=True)


def follow_and_resume(task, python, tolerance=1e-4):
    run = (*TASKS[task], *RUN, *SCALED_PIPELINE)
    folder = train(*run, python, "train.steps=2")
    assert_follows(train(*run, python, folder=folder), train(*run, SIMULATED), tolerance)


@pytest.mark.parametrize("task", ["bert_pretraining", "squad", "mrpc", "fastspeech2"])
def test_a_scaled_pipeline_follows_the_xla_runner_and_resumes(task, without_dropout):
    follow_and_resume(task, stand_in())
    options = recorded_sessions()[0]["options"]
    assert (options["enablePipelining"], options["autoRecomputation"]) == (True, "Pipeline")


@pytest.mark.ipu_hardware
@pytest.mark.parametrize("task", ["bert_pretraining", "squad", "mrpc", "fastspeech2"])
def test_the_same_on_real_ipus(task, without_dropout):
    if not (python := os.environ.get("LAUNCHER_IPU_PYTHON")):
        pytest.skip("LAUNCHER_IPU_PYTHON does not name the Poplar SDK's Python")
    follow_and_resume(task, f"hardware.python={json.dumps([python])}", tolerance=1e-3)


@pytest.mark.parametrize(
    ("optimizer", "layout"),
    [
        ("adamw optimizer.rate_factors={embed:3}", "batch.replicas=2 batch.micro=4"),
        (
            "adam optimizer={weight_decay:0.1,bias_correction:rate,epsilon:0.01}",
            "execution_mode=phased",
        ),
        ("lamb task.frozen=[layers.1.kernel,head.bias]", "execution_mode=sharded infeed=per_core"),
        ("sgd optimizer={momentum:0,reduction:sum}", "batch.micro=4 batch.device_iterations=4"),
    ],
)
def test_each_optimizer_can_move_between_a_cpu_and_an_ipu(optimizer, layout, without_dropout):
    run = (*STACK, "batch.global_size=16", "eval.every_steps=4", *f"optimizer={optimizer}".split())
    folder = train(*run, "train.steps=2")
    train(*run, "hardware=ipu_pod4", *layout.split(), stand_in(), "train.steps=9", folder=folder)
    assert_follows(train(*run, folder=folder), train(*run))


def test_a_resumed_run_draws_the_same_masks():
    run = (*ON_AN_IPU, stand_in(), "schedule=constant", "eval.max_examples=0")
    resumed = train(*run, folder=train(*run, "train.steps=1"))
    assert_same_bits(saved_arrays(resumed), saved_arrays(whole := train(*run)))
    assert column(whole, "loss") != column(train(*run, "task.dropout=0"), "loss")


def test_the_log_has_the_rate_that_a_call_has_kept():
    table = "schedule.table={0:0.1,1:0.2,2:0.3,4:0.4}"
    run = (*ON_AN_IPU, "schedule=piecewise", table, "batch.device_iterations=3", "train.steps=5")
    folder = train(*run, stand_in(), "eval.max_examples=0")
    assert column(folder, "learning_rate") == [0.1, 0.1, 0.1, 0.3, 0.4]
    assert [session["steps"] for session in recorded_sessions()] == [3, 1]


def test_the_keys_reach_popart():
    keys = (
        "hardware={stochastic_rounding:true,floating_point_exceptions:true,half_partials:true,"
        "half_optimizer_state:true,shard_optimizer:true,outlining:false,fully_connected_pass:false,"
        "max_copy_merge_size:64,exchange_target:memory,group_host_syncs:true,synthetic_fill:zeros,"
        "engine_cache:true,reports:true,cycle_count:true,model_version:ipu1,batch_slices:2,"
        "io_tiles:32,shard_weights:true}"
    )
    run = (*SMALL_BERT, "task.data=synthetic", "precision=float16", "execution_mode=phased")
    run += ("hardware=ipu_model", "batch.replicas=2", "train.steps=2", "eval.max_examples=0")
    folder = train(*run, keys, stand_in())
    assert folder.status().state == "finished", folder.status().reason
    (session,) = recorded_sessions()
    options, device = session["options"], session["device"]
    assert (device["kind"], device["ipus"], device["tilesPerIPU"]) == ("IpuModel", 4, 1216)
    off_chip = [["OffChip", "IO", "IO", "On"], 2, 8192]
    expected = {
        **dict.fromkeys(["enableStochasticRounding", "enableFloatingPointChecks"], True),
        **dict.fromkeys(["groupHostSync", "enableEngineCaching"], True),
        **dict.fromkeys(["enableOutlining", "enableFullyConnectedPass"], False),
        "partialsTypeMatMuls": "half",
        "convolutionOptions": {"partialsType": "half"},
        "syntheticDataMode": "Zeros",
        "virtualGraphMode": "ExecutionPhases",
        "executionPhaseSettings": {"phases": 6, "stages": 2},
        "batchSerializationSettings": {"factor": 2},
        "numIOTiles": 32,
        "weightTensorLocationSettings": off_chip,
        "optimizerStateTensorLocationSettings": off_chip,
    }
    assert {key: options[key] for key in expected} == expected
    assert options["engineOptions"]["opt.maxCopyMergeSize"] == "64"
    assert options["engineOptions"]["opt.internalExchangeOptimisationTarget"] == "memory"
    assert options["cachePath"].startswith(os.environ["XDG_CACHE_HOME"])
    reports = folder.path / "reports" / "training"
    assert (reports / "profile.pop").exists()
    assert len((reports / "cycles.txt").read_text().split()) == 2


@pytest.mark.parametrize("how", ["inference.low_latency=true", "hardware.constant_weights=false"])
def test_inference_scores_as_on_a_cpu(how):
    run = (*STACK[:1], "inference.enabled=true", "batch.micro=1", "batch.replicas=2")
    ipu = ("hardware=ipu_pod4", "execution_mode=pipeline", how, stand_in())
    folder = train(*run, *ipu, "execution_mode.stages=1")
    assert column(folder, "eval_loss") == pytest.approx(column(train(*run), "eval_loss"), abs=1e-5)
    assert column(folder, "eval_rejoined") == [1]
    options, is_hurried = recorded_sessions()[0]["options"], "latency" in how
    assert options["enablePrefetchDatastreams"] == options["enablePipelining"] != is_hurried
    assert options["constantWeights"] == is_hurried


def test_a_validation_gets_the_trained_weights_and_each_its_own_cached_program():
    run = (*ON_AN_IPU, "validation.batch.micro=3", "hardware.engine_cache=true", stand_in())
    for seed in (0, 1):
        metrics = train(*run, f"seed={seed}").status().metrics
        assert metrics["validation_loss"] == pytest.approx(metrics["eval_loss"])
    caches = [session["options"]["cachePath"] for session in recorded_sessions()]
    assert caches[0] == caches[3] and caches[2] != caches[5]


def test_a_driver_that_dies_fails_the_run_and_its_checkpoint_stands():
    run = (*ON_AN_IPU, "checkpoint.every_steps=2", "eval.max_examples=0")
    folder = train(*run, stand_in("die:4"))
    assert (folder.status().state, folder.saved_steps()) == ("failed", [2])
    assert re.search("(?s)killed by SIGABRT.*the link to IPU 3 is down", folder.status().reason)
    assert train(*run, stand_in(), folder=folder).saved_steps() == [2, 4]


def test_the_reports_of_a_graph_that_does_not_fit_are_kept():
    folder = train(*ON_AN_IPU, "hardware.reports=true", stand_in("memory"))
    assert "Out of memory on tile 0" in folder.status().reason
    assert "lower batch.micro" in folder.status().reason
    reports = {file.name for file in folder.path.glob("reports/training/*")}
    assert reports == {"profile.pop", "summary.txt"}


def test_from_the_command_line():
    run = (*LINE, "hardware=ipu_pod4", "train.steps=2")
    refusal = launcher(*run, f"hardware.python={sys.executable}", status=2).stderr
    assert "No module named 'popart'" in refusal and "hardware.simulate=true" in refusal
    assert not Path("outputs").exists()

    alone = json.loads(launcher("plan", "--json", "--compile", *run).stdout)
    assert (alone["is_lower_bound"], alone["is_compiled"]) == (True, False)
    assert json.loads(launcher("plan", "--json", "--compile", *run, stand_in()).stdout)[
        "is_compiled"
    ]
    assert [session["device"]["kind"] for session in recorded_sessions()] == ["OfflineIpu"]

    launcher(*run, stand_in(), "name=ipu")
    assert only_run("ipu").model_file.exists()


def test_the_driver_imports_only_what_the_sdk_has():
    files = list((ROOT / "launcher/trainer/runners/ipu/popart_driver").glob("*.py"))
    assert files
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    names = {x.module for x in nodes if isinstance(x, ast.ImportFrom) and not x.level}
    names |= {alias.name for x in nodes if isinstance(x, ast.Import) for alias in x.names}
    assert names - sys.stdlib_module_names == {"numpy", "popart"}
