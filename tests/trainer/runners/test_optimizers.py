import json

import numpy as np
import optax
import pytest

from launcher.errors import InputError
from tests.helpers import SMALL_BERT, oracle, saved_arrays, train, workload
from tests.trainer.plan.test_schedules import fastspeech2_overrides

RNG = np.random.default_rng(0)
START = {"kernel": RNG.normal(size=(2, 3)).tolist(), "bias": [0.0, 0.0, 0.0]}
GRADIENTS = [{k: RNG.normal(size=np.shape(v)).tolist() for k, v in START.items()} for _ in range(4)]


def weights_after_each_step(start, gradients, *overrides):
    def spelled(value):
        return json.dumps(value).replace('"', "")

    loaded = workload(
        "task=given_gradients",
        f"task.start={spelled(start)}",
        f"task.gradients={spelled(gradients)}",
        "batch.micro=1",
        "train.shuffle=false",
        "optimizer.clip_norm=null",
        *overrides,
    )
    runner, schedules = loaded.runner, loaded.schedules
    runner.initialize({})
    for step in range(loaded.order.steps_per_epoch):
        batch = runner.place(loaded.build(range(step, step + 1)))
        runner.advance(batch, [schedules.learning_rate(step)], [schedules.loss_scale(step)])
        yield {name: runner.export()[f"trained.model.{name}"] for name in start}


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize(("loss_scale", "velocity_scaling"), [(1, 1), (64, 0.125)])
def test_sgd_equals_the_oracle(index, loss_scale, velocity_scaling):
    case = oracle("bert_synthetic_oracle.json")["sgd"]["cases"][index]
    # Each gradient comes in two halves, which the sum reduction has to add up.
    halves = [{"w": [[x / 2 for x in g]]} for g in case["summed_unscaled_gradients"] for _ in "ab"]
    found = weights_after_each_step(
        {"w": [case["w0"]]},
        halves,
        "batch.accumulation=2",
        "optimizer=sgd",
        "optimizer.reduction=sum",
        *(f"optimizer.{key}={case[key]}" for key in ("momentum", "dampening", "weight_decay")),
        f"optimizer.velocity_scaling={velocity_scaling}",
        "schedule=constant",
        f"schedule.learning_rate={case['lr']}",
        f"schedule.loss_scale.value={loss_scale}",
    )
    np.testing.assert_allclose([each["w"][0] for each in found], case["w_after"], rtol=1e-6)


def test_adamw_in_the_keras_form_equals_the_oracle():
    case = oracle("fastspeech2_oracle.json")["adamw"]
    options = case["options"]
    found = weights_after_each_step(
        {"kernel": case["w0"][0], "bias": case["w0"][1]},
        [{"kernel": kernel, "bias": bias} for kernel, bias in case["gradients"]],
        *fastspeech2_overrides(options | {"epochs": 25}),  # 100 steps, as in the oracle
        *(f"optimizer.{key}={options[key]}" for key in ("beta1", "beta2", "epsilon")),
        f"optimizer.weight_decay={options['weight_decay_rate']}",
        "optimizer.no_decay=[bias]",
        "optimizer.bias_correction=rate",
        "optimizer.clip_norm=0.5",
    )
    for weights, (kernel, bias) in zip(found, case["w_after"], strict=True):
        np.testing.assert_allclose([*weights["kernel"], *weights["bias"]], kernel + bias, rtol=1e-5)


MASK = {"kernel": True, "bias": False}


@pytest.mark.parametrize(
    ("overrides", "peer"),
    [
        (
            "optimizer=adamw optimizer.weight_decay=0.3",
            optax.adamw(0.1, weight_decay=0.3, mask=MASK),
        ),
        (
            "optimizer=adam optimizer.weight_decay=0.3 optimizer.clip_norm=2",
            optax.chain(
                optax.clip_by_global_norm(2), optax.add_decayed_weights(0.3, MASK), optax.adam(0.1)
            ),
        ),
        ("optimizer=lamb", optax.lamb(0.1, weight_decay=0.01, mask=MASK)),
        ("optimizer=sgd", optax.sgd(0.1, momentum=0.9)),
        ("+optimizer._target_=optax.lion +optimizer.b1=0.5", optax.lion(0.1, b1=0.5)),
    ],
)
def test_optimizers_follow_optax(overrides, peer):
    expected = {name: np.array(values, np.float32) for name, values in START.items()}
    state = peer.init(expected)
    constant = ("schedule=constant", "schedule.learning_rate=0.1")
    found = weights_after_each_step(START, GRADIENTS, *constant, *overrides.split())
    for weights, gradient in zip(found, GRADIENTS, strict=True):
        updates, state = peer.update({k: np.array(v) for k, v in gradient.items()}, state, expected)
        expected = optax.apply_updates(expected, updates)
        for name in START:
            np.testing.assert_allclose(weights[name], expected[name], atol=2e-5)


def test_lamb_clips_the_weight_norm():
    lamb = ("optimizer=lamb", "optimizer.max_weight_norm=0.25", "schedule=constant")
    first = next(weights_after_each_step(START, GRADIENTS, *lamb, "schedule.learning_rate=0.1"))
    assert np.linalg.norm(first["kernel"] - START["kernel"]) == pytest.approx(0.1 * 0.25, rel=1e-4)


def test_patterns_reach_single_layers():
    def change(*overrides):
        sgd = ("optimizer=sgd", "optimizer.clip_norm=null", "schedule=constant", "train.steps=1")
        rate = "schedule.learning_rate="
        before = saved_arrays(train(*SMALL_BERT, *sgd, f"{rate}0", *overrides))
        after = saved_arrays(train(*SMALL_BERT, *sgd, f"{rate}1", *overrides))
        return {name: after[name] - before[name] for name in after}

    frozen = "task.frozen=[layers.0.ff_in.*,input_embedding.*]"
    plain = change(frozen)
    scaled = change(frozen, "optimizer.rate_factors={word_embedding.*:8,layers.1.*:0.5}")
    table, output = "trained.word_embedding.table", "trained.layers.ff_out.kernel"
    np.testing.assert_allclose(scaled[table], 8 * plain[table], atol=1e-6)
    np.testing.assert_allclose(scaled[output], plain[output] * [[[1]], [[0.5]]], atol=1e-6)
    assert [layer.any() for layer in plain["trained.layers.ff_in.kernel"]] == [False, True]
    assert not plain["frozen.input_embedding.positions"].any()


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(InputError, match=r"kernal matches no parameter; the nearest is kernel"):
        workload("task=line", "optimizer.rate_factors={kernal:2}")
