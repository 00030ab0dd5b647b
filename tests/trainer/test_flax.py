"""Flax and stateful Equinox models, against loops that use nothing of the launcher's."""

import functools
import re

import equinox as eqx
import jax
import numpy as np
import onnxruntime
import optax
import pytest

import launcher
from launcher.trainer.checkpoints import store
from launcher.trainer.checkpoints.pretrained_weights import named_weights
from launcher.trainer.runners.xla.state import result_arrays
from tests.helpers import (
    assert_same_bits,
    column,
    data_problems,
    own,
    saved_arrays,
    train,
    workload,
)

nnx = pytest.importorskip("flax.nnx")
from tests.own import flax_tasks  # noqa: E402

STEPS, SIZE = 6, 16
PLAIN = (
    *(f"train.steps={STEPS}", f"batch.global_size={SIZE}", "train.shuffle=false"),
    *("schedule.learning_rate=0.02", "optimizer=adam", "optimizer.clip_norm=null"),
)


def linen(key):
    net = flax_tasks.LinenNet()
    variables = net.init(key, np.zeros((1, 5, 5, 1), np.float32), False)

    def apply(params, statistics, x, training):
        variables = {"params": params, "batch_stats": statistics}
        logits, changed = net.apply(variables, x, training, mutable=["batch_stats"])
        return logits, changed["batch_stats"]

    return apply, variables["params"], variables["batch_stats"]


def nnx_net(key):
    graph, params, statistics = nnx.split(flax_tasks.NnxNet(nnx.Rngs(key)), nnx.Param, ...)

    def apply(params, statistics, x, training):
        net = nnx.merge(graph, params, statistics, copy=True)
        return net(x, training), nnx.state(net, nnx.BatchStat)

    return apply, params, statistics


def equinox(key):
    net, state = eqx.nn.make_with_state(flax_tasks.EquinoxNet)(key)
    params, rest = eqx.partition(net, eqx.is_array)

    def apply(params, state, x, training):
        net = eqx.nn.inference_mode(eqx.combine(params, rest), not training)
        return jax.vmap(net, (0, None), (0, None), axis_name="batch")(x, state)

    return apply, params, state


LIBRARIES = {"Linen": linen, "Nnx": nnx_net, "Equinox": equinox}
IN_PARTS = (
    *own("flax_tasks.InParts", model="{num_layers:2}"),
    "+task.parts={before:[first],after:[last]}",
)
STATISTICS = {
    "Linen": ["batch_stats.BatchNorm_0.mean", "batch_stats.BatchNorm_0.var"],
    "Nnx": ["norm.mean", "norm.var"],
    "Equinox": ["norm.batch_counter", "norm.batch_state_index.0", "norm.batch_state_index.1"],
}


@functools.cache
def plain_loop(library):
    """Each step's loss, the weights and statistics after each step, and the evaluating model."""
    apply, params, statistics = LIBRARIES[library](jax.random.key(0))
    optimizer, (inputs, labels) = optax.adam(0.02), flax_tasks.images("train")

    @jax.jit
    def step(params, statistics, moments, x, y):
        def loss_of(params):
            logits, new = apply(params, statistics, x, True)
            return flax_tasks.cross_entropy(logits, y).mean(), new

        (loss, new), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return loss, optax.apply_updates(params, updates), new, moments

    moments, losses, history = optimizer.init(params), [], []
    for x, y in zip(np.split(inputs, STEPS), np.split(labels, STEPS), strict=True):
        loss, params, statistics, moments = step(params, statistics, moments, x, y)
        losses.append(float(loss))
        history.append((params, statistics))
    return losses, history, jax.jit(functools.partial(apply, training=False))


@pytest.mark.parametrize(
    ("library", "layout"),
    [
        ("Linen", ""),
        ("Linen", "batch.replicas=4 execution_mode=fsdp"),
        ("Nnx", ""),
        ("Nnx", "batch.replicas=4"),
        ("Equinox", "batch.replicas=2"),
    ],
)
def test_batch_norm_follows_a_plain_loop(library, layout):
    losses, history, predict = plain_loop(library)
    run = train(*own(f"flax_tasks.{library}"), *PLAIN, *layout.split())
    assert column(run, "loss") == pytest.approx(losses, abs=1e-4)
    arrays = saved_arrays(run)
    for name, expected in zip(STATISTICS[library], jax.tree.leaves(history[-1][1]), strict=True):
        np.testing.assert_allclose(arrays[f"model_state.{name}"], expected, atol=1e-4)
    assert not any(name.endswith(".value") for name in arrays)
    inputs, labels = flax_tasks.images("eval")
    held_out = flax_tasks.cross_entropy(predict(*history[-1], inputs)[0], labels).mean()
    assert column(run, "eval_loss") == pytest.approx([float(held_out)], abs=1e-4)


def test_the_average_of_weights_and_state_is_evaluated_exported_and_started_from():
    losses, history, predict = plain_loop("Nnx")
    ema, (inputs, labels) = optax.ema(0.7), flax_tasks.images("eval")
    state = ema.init(history[0])
    for each in history:
        average, state = ema.update(each, state)
    logits = predict(*average, inputs)[0]
    expected = float(flax_tasks.cross_entropy(logits, labels).mean())

    task = own("flax_tasks.Nnx")
    words = *task, *PLAIN, "ema.decay=0.7", "export=true", "+validation.batch.micro=32"
    run = train(*words, "debug.collections.weights.save_interval=5")
    assert column(run, "loss") == pytest.approx(losses, abs=1e-4)
    assert column(run, "eval_loss") == pytest.approx([expected], abs=1e-4)
    assert run.status().metrics["validation_loss"] == pytest.approx(expected, abs=1e-4)
    exported = onnxruntime.InferenceSession(run.model_file).run(None, {"x": inputs[:1]})
    np.testing.assert_allclose(exported[0], logits[:1], atol=1e-4)
    seen = launcher.create_trial(run.tensors).tensor("state.norm.mean.weight").value(5, "TRAIN")
    np.testing.assert_allclose(seen, history[4][1]["norm"]["mean"][...], atol=1e-4)
    again = train(*task[:2], "inference.enabled=true", f"task.init_from={run.path}")
    assert column(again, "eval_loss") == pytest.approx([expected], abs=1e-4)
    tuned = workload(*task, "ema.decay=0.7", f"task.init_from={run.path}")
    tuned.initialize()
    assert_same_bits(tuned.runner.export_result(), result_arrays(saved_arrays(run)))


def test_a_resume_has_the_same_bits_even_from_names_with_value(reference):
    """Checkpoints of 0.1.0 name a Flax variable's array by its whole path."""
    words = *own("flax_tasks.NnxDropout"), "batch.micro=4", "task.frozen=[again.bias.value]"
    whole, run = reference(*words, "train.steps=4"), train(*words, "train.steps=2")
    saved = store.read(run.checkpoint(2))
    older = {
        name + ".value" * name.endswith(("kernel", "bias")): x for name, x in saved.arrays.items()
    }
    with run.take() as writer:
        writer.remove(run.checkpoint(2))
        store.write(writer, store.Checkpoint(2, older, saved.host_state))
    assert_same_bits(saved_arrays(train(*words, "train.steps=4", folder=run)), saved_arrays(whole))


def test_nnx_dropout_has_a_mask_for_each_example_and_step_and_ties_stay(reference):
    words = *own("flax_tasks.NnxDropout"), "batch.micro=4", "task.frozen=[again.bias.value]"
    run = reference(*words, "train.steps=4")
    masks = [mask for name in ("mask_0", "mask_1") for mask in column(run, name) if mask]
    assert len(set(masks)) == len(masks) > 4
    assert {*dict(named_weights(saved_arrays(run)))} == {"again.kernel", "again.bias", "salt"}


def test_decay_spares_biases_and_norms_of_any_rank():
    words = *own("flax_tasks.OnlyDecay"), "schedule.learning_rate=0.5", "optimizer.weight_decay=1"
    run = train(*words, "train.steps=2", "checkpoint.every_steps=1")
    before, after = (dict(named_weights(saved_arrays(run, steps))) for steps in (1, 2))
    moved = {name for name in before if (before[name] != after[name]).any()}
    assert moved == {f"attention.{name}.kernel" for name in ("query", "key", "value", "out")}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            own("flax_tasks.StatisticsAsParameters", library="linen"),
            "never be updated; subclass launcher.BatchTask",
        ),
        (
            own("flax_tasks.StatisticsAsParameters", library="nnx", updates=False),
            "norm.mean is a running statistic among the parameters, where it would be trained",
        ),
        (
            (*own("flax_tasks.StatisticsAsParameters", library="nnx"), "task.frozen=[norm.*]"),
            "never be updated",
        ),
        (
            own("flax_tasks.NnxDropout", keeps_rngs=True),
            r"flax_tasks.py, line \d+\) has the same key for every example",
        ),
        (own("flax_tasks.OldState"), r"returns state.batch_stats.BatchNorm_0.mean as it was given"),
        (own("flax_tasks.Scanned", adapts=True), "updates centre, which is among the parameters"),
        ((*IN_PARTS, "+task.adapts=first"), "updates first.centre, which is among the parameters"),
        ((*IN_PARTS, "+task.adapts=layer"), "updates layers.0.centre, which is among"),
        (own("flax_tasks.WrongShape"), r"ScopeParamShapeError.*\(.*flax_tasks.py, line \d+\)$"),
    ],
)
def test_a_trap_is_refused(words, expected):
    assert re.search(expected, data_problems(*words))


def test_parts_may_read_a_variable_that_they_do_not_update():
    parameters = workload(*IN_PARTS).traced.parameters
    assert "centre" in parameters.split(parameters.shapes)[1]["layers"]


def test_fixed_statistics_may_be_frozen():
    words = own("flax_tasks.StatisticsAsParameters", library="linen", updates=False)
    parameters = workload(*words, "task.trained=[params.*]").traced.parameters
    assert [*parameters.split(parameters.shapes)[1]["model"]] == STATISTICS["Linen"]


def test_scanned_layers_with_dropout_are_exported():
    run = train(*own("flax_tasks.Scanned"), "train.steps=1", "export=true")
    weights, images = dict(named_weights(saved_arrays(run))), flax_tasks.images("eval")[0][:1]
    x = images[:, 0, :2, 0]
    for kernel, bias in zip(weights["linear.kernel"], weights["linear.bias"], strict=True):
        x = (x - 1) @ kernel + bias
    (exported,) = onnxruntime.InferenceSession(run.model_file).run(None, {"x": images})
    np.testing.assert_allclose(exported, x, atol=1e-5)


def test_a_wildcard_spares_a_bare_state_and_a_type_may_go_by_a_path_with_value():
    types = "task.compute_dtypes={*:bfloat16,out.kernel.value:float32}"
    parameters = workload(*own("flax_tasks.BareState"), types).traced.parameters
    entries = ("(state)", ""), ("model", "out.kernel"), ("model", "out.bias")
    found = [parameters.compute_type(*entry, "float32").name for entry in entries]
    assert found == ["float32", "float32", "bfloat16"]
