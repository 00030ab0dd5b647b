"""What is saved, against tensors that the tests work out for themselves."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher import StepUnavailable, TensorUnavailable, create_trial
from launcher.cli.main import run
from launcher.tasks.dropout import Dropout
from launcher.trainer.checkpoints.pretrained_weights import named_weights
from launcher.trainer.debug.selection import tensor_bytes
from launcher.trainer.debug.settings import REDUCTIONS
from tests.helpers import (
    LINE,
    STACK,
    assert_same_bits,
    column,
    oracle,
    saved_arrays,
    shared,
    train,
    workload,
)

BASE = (*STACK, "train.steps=4", "batch.global_size=8", "schedule.loss_scale.value=64")
BASE += ("checkpoint.every_steps=1", "checkpoint.keep_last=9")
EVERYTHING = (
    "debug.hook={save_all:true,save_interval:2,save_raw_tensor:true,export_tensorboard:true}",
    f"debug.hook.reductions=[{','.join(REDUCTIONS)}]",
)
PIPELINE = "execution_mode=pipeline execution_mode.layers_per_stage=[2,3] batch.micro=2"
PIPELINE += " batch.replicas=2 batch.device_iterations=3 debug.hook.include_workers=all"


def in_numpy(name, x):
    x = np.ravel(x).astype(np.float64)
    x, name = (np.abs(x), name[4:]) if name.startswith("abs_") else (x, name)
    if name.endswith("_norm"):
        return np.linalg.norm(x, int(name[1]))
    return getattr(np, {"variance": "var"}.get(name, name))(x)


def true_tensors(folder, overrides, step):
    """From the checkpoint before the step, with the task's own functions and `jax.grad`."""
    loaded, arrays = workload(*overrides), saved_arrays(folder, step)
    task, blocks = loaded.data.task, loaded.build(range(step, step + 1))
    rows = {name: x[0, 0] for name, x in blocks[0, 0].fields.items()}
    layers = {name: arrays[f"trained.layers.{name}"] for name in ("kernel", "bias")}
    weights = dict(named_weights(arrays))

    def forward(embed, layers, bias, example):
        off = Dropout(jax.random.key(0), False)
        carries = [task.embed({"embed": embed}, None, example, off)]
        for index in range(5):
            own = jax.tree.map(lambda x, index=index: x[index], layers)
            carries.append(task.layer(own, carries[-1], example, off))
        output = task.head({"embed": embed, "head": {"bias": bias}}, carries[-1], example, off)
        return task.losses(output, example)["word"], (carries[3]["x"], output["logits"])

    def loss(*params):
        sums, outputs = jax.vmap(functools.partial(forward, *params))(rows)
        return sums.sum() / rows["length"].sum(), outputs

    (value, (layer_2, logits)), gradients = jax.jit(jax.value_and_grad(loss, (0, 1), True))(
        weights["embed"], layers, weights["head.bias"]
    )
    return {
        "layers.3.kernel.weight": layers["kernel"][3],
        "layers.1.bias": layers["bias"][1],
        "input/tokens": rows["tokens"],
        "layers.2_output_1": layer_2,
        "head_output_1": logits,
        "loss_output_0": value,
        "gradient/embed.weight": gradients[0],
        "gradient/layers.4.kernel.weight": gradients[1]["kernel"][4],
        "optimizer/moments.mu/layers.2.bias": arrays["optimizer.layers.moments.mu.bias"][2],
    }


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", PIPELINE])
def test_values_and_reductions_are_the_true_ones(layout, monkeypatch):
    monkeypatch.setattr(Dropout, "__call__", lambda self, x, rate: x)
    folder = train(*BASE, *EVERYTHING, *layout.split())
    trial = create_trial(folder.path)
    for name, expected in true_tensors(folder, BASE, 2).items():
        tensor = trial.tensor(name)
        workers = tensor.workers(2, "TRAIN")
        assert len(workers) == (2 if layout and np.shape(expected)[:1] == (8,) else 1)
        for number, worker in enumerate(workers):
            # Two passes, in each of which a replica has two rows.
            own = expected[np.arange(8) // 2 % 2 == number] if workers[1:] else expected
            np.testing.assert_allclose(tensor.value(2, "TRAIN", worker), own, 1e-4, 1e-6)
            for reduction in (each for each in REDUCTIONS if "prod" not in each):
                found = tensor.reduction_value(2, reduction, "TRAIN", worker)
                assert found == pytest.approx(in_numpy(reduction, own), 1e-4, 1e-5), name


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["phased", "fsdp"])
def test_other_modes_have_the_same_names_and_figures_with_dropout_on(mode, reference):
    expected = create_trial(reference(*BASE, *EVERYTHING).path)
    some = "debug.hook={save_all:true,save_interval:2,reductions:[l2_norm],eval:{end_step:0}}"
    found = create_trial(train(*BASE, some, f"execution_mode={mode}", "batch.replicas=2").path)
    assert found.tensor_names() == expected.tensor_names(mode="TRAIN")
    for name in found.tensor_names():
        norms = [trial.tensor(name).reductions("l2", "TRAIN") for trial in (found, expected)]
        assert norms[0] == pytest.approx(norms[1], 1e-4, 1e-6), name


def test_looking_changes_no_bit_of_the_run(reference):
    assert_same_bits(saved_arrays(reference(*BASE, *EVERYTHING)), saved_arrays(train(*BASE)))


def test_upstreams_patterns_find_the_built_in_collections(reference):
    trial = create_trial(reference(*BASE, *EVERYTHING).path)
    upstream = oracle("hook_oracle.json")["configs"]["core__all_params.json"]["collections"]
    for name in ("weights", "biases", "gradients", "losses"):
        matched = trial.tensor_names(regex=upstream[name]["include_regex"][0])
        ours = trial.tensor_names(collection=name)
        assert ours and ours == [each for each in matched if not each.startswith("optimizer/")]


def test_a_run_saves_the_steps_that_upstreams_did():
    file, known = "mxnet__test_hook_reduce_config_hook.json", oracle("hook_oracle.json")
    steps = ("train.steps=12", "eval.every_steps=8", "batch.micro=6", "debug.output_dir=tensors")
    trial = create_trial(
        train(*LINE[2:], *steps, f"debug.config={shared('hook_configs') / file}").path
    )
    pairs = {"kernel.weight": "Net_fc1.weight", "gradient/bias": "gradient/Net_fc1.weight"}
    for ours, theirs in (pairs | {"loss_output_0": "CrossEntropyLoss_output_0"}).items():
        expected = known["configs"][file]["run"]["tensors"][theirs]
        for mode in ("TRAIN", "EVAL"):
            found = [step for step in trial.tensor(ours).steps(mode) if (mode, step) != ("EVAL", 7)]
            assert found == expected.get(mode, []), (ours, mode)
    assert trial.path.resolve().parent == Path("tensors").absolute()


def test_a_resume_doubles_no_step_and_the_store_is_whole_meanwhile():
    run = (*LINE[2:], "train.steps=9", "eval.every_steps=3", "debug.hook.save_interval=1")
    run += ("debug.collections.gradients={}", "checkpoint.every_steps=3", "checkpoint.keep_last=9")
    folder = train(*run)
    before = {
        file.name: file.read_bytes() for file in folder.tensors.rglob("*.*") if file.is_file()
    }
    trial, seen = create_trial(folder.path), []
    assert trial.steps() == list(range(9 + 3 * 3))
    for steps in (6, 9):
        folder.checkpoint(steps).rename(f"lost-{steps}")
    train(
        *run,
        folder=folder,
        stop=lambda: seen.append((trial.steps("TRAIN"), trial.loaded_all_steps)),
    )
    assert ([0, 1, 2, 3], False) in seen and trial.loaded_all_steps
    assert before == {f.name: f.read_bytes() for f in folder.tensors.rglob("*.*") if f.is_file()}


def test_inference_is_the_mode_predict():
    looking = ("debug.hook={save_interval:2,reductions:[max]}", "debug.collections.inputs={}")
    trial = create_trial(train(*LINE[2:], "inference.enabled=true", *looking).path)
    assert trial.modes() == ["PREDICT"]
    assert trial.tensor("input/index").reductions("max", "PREDICT") == {0: 7, 2: 20}
    with pytest.raises(StepUnavailable):
        trial.tensor("input/index").value(1)
    with pytest.raises(TensorUnavailable, match="has only max"):
        trial.tensor("input/index").value(2)


def test_the_estimate_of_the_space_is_near(reference):
    loaded, folder = workload(*BASE, *EVERYTHING), reference(*BASE, *EVERYTHING)
    taken = sum(file.stat().st_size for file in folder.tensors.glob("steps/*"))
    assert tensor_bytes(loaded.plan, loaded.traced, loaded) == pytest.approx(taken, rel=0.15)


def test_tensorboard_reads_the_hooks_export(reference):
    folder = reference(*BASE, *EVERYTHING)
    events = EventAccumulator(str(folder.tensors / "tensorboard" / "TRAIN")).Reload()
    losses = [each.value for each in events.Scalars("losses/loss_output_0")]
    assert losses == pytest.approx(column(folder, "loss")[::2])
    assert events.Histograms("weights/embed.weight")[0].histogram_value.num == 32 * 16


def test_histograms_at_checkpoints_and_a_profile():
    extras = (
        "log.tensorboard=true",
        "log.histograms=true",
        "profile={steps:2,start_step:1,memory:true}",
    )
    folder = train(*LINE[2:], "train.steps=6", "checkpoint.every_steps=3", *extras)
    events = EventAccumulator(str(folder.path / "tensorboard"), {"histograms": 0}).Reload()
    (tag,) = [tag for tag in events.Tags()["scalars"] if "kernel" in tag]
    kernel = dict(named_weights(saved_arrays(folder)))["kernel"]
    assert events.Scalars(tag)[-1].value == pytest.approx(np.linalg.norm(kernel))
    assert [[x.step for x in events.Histograms(t)] for t in events.Tags()["histograms"]] == [
        [2, 5]
    ] * 2
    (trace,) = folder.path.glob("profile/trace/**/*.xplane.pb")
    assert jax.profiler.ProfileData.from_file(str(trace)).planes
    memory = json.loads((folder.path / "profile" / "memory.json").read_text())
    assert memory["peak_bytes"] > memory["device_bytes"]["temp"] > 0
    assert column(folder, "step") == list(range(6))


def test_the_command_lists_prints_and_plots(reference, capsys):
    folder = reference(*BASE, *EVERYTHING)

    def printed(*words, status=0):
        assert run(["tensors", str(folder.path), *words]) == status
        return "".join(capsys.readouterr())

    assert "gradient/layers.4.bias" in printed()
    records = [json.loads(line) for line in printed("loss_output_0", "--json").splitlines()]
    assert [(x["mode"], x["step"]) for x in records] == [("TRAIN", 0), ("TRAIN", 2), ("EVAL", 0)]
    assert [x["value"] for x in records[:2]] == pytest.approx(column(folder, "loss")[::2])
    assert "l2_norm in TRAIN" in printed("embed.weight", "--plot", "l2_norm")
    assert "0.01" in printed("scalar/learning_rate", "--step=2", "--values")
    assert "did you mean embed.weight?" in printed("embed.wieght", status=2)
    assert "the nearest are 0 and 2" in printed("--step=1", status=2)
