"""The layout never changes the answer. Every run here has dropout on and a tied embedding."""

import jax
import numpy as np
import pytest

from tests.helpers import (
    SMALL_BERT,
    STACK,
    assert_same_losses,
    column,
    saved_arrays,
    shared,
    train,
    workload,
)

BERT = (*SMALL_BERT, "task.model.num_layers=4", "train.steps=10", "batch.global_size=8")
BERT += ("schedule.learning_rate=0.01", "checkpoint.keep_last=0")
TWO_REPLICAS = "batch.micro=1 batch.replicas=2"
UNEVEN = "execution_mode.layers_per_stage=[1,2,1]"


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "batch.micro=2 batch.replicas=2",
        f"{TWO_REPLICAS} execution_mode=sharded {UNEVEN}",
        f"{TWO_REPLICAS} execution_mode=pipeline {UNEVEN}",
        f"{TWO_REPLICAS} execution_mode=phased",
        f"{TWO_REPLICAS} execution_mode=fsdp",
    ],
)
def test_bert_follows_one_batch_of_eight(layout, reference):
    assert_same_losses(train(*BERT, *layout.split()), reference(*BERT))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_bert_in_half_precision_stays_near_float32(precision, tolerance, reference):
    folder = train(*BERT, f"precision={precision}", "schedule.loss_scale.value=128")
    gaps = np.abs(np.subtract(column(folder, "loss"), column(reference(*BERT), "loss")))
    assert 1e-5 < gaps[:5].max() < tolerance  # later, the two runs drift apart


@pytest.mark.slow
def test_length_buckets_change_no_loss():
    data = shared("squad/train-v1.1-part.json")
    run = ("task=squad", f"task.train_files={data}", "task.model.hidden_size=16", "train.steps=4")
    run += ("task.sequence_length=256", "task.model.init_std=0.2", "batch.global_size=8")
    cut = ("execution_mode.length_buckets=[160]", "batch.micro=2", "batch.replicas=2")
    assert_same_losses(train(*run, *cut), train(*run))


def test_berts_dropout_is_on():
    loaded = workload(*BERT)
    loaded.initialize()
    batch = loaded.runner.place(loaded.build(range(1)))
    without = loaded.runner.evaluate(batch)[0]["mlm"].sum()
    assert abs(loaded.runner.advance(batch, [0], [1]).loss_sums["mlm"][0] - without) > 1e-2


# LAMB takes norms over each layer's tensors, so it is the optimizer that a layout could mislead.
LAMB = (*STACK, "optimizer=lamb", "batch.global_size=16", "task.frozen=[layers.1.kernel,head.bias]")
PIPELINE = "execution_mode=pipeline execution_mode.layers_per_stage=[2,0,3] batch.replicas=2"
OFFLOAD = "execution_mode.offload_optimizer=true"


@pytest.mark.parametrize(
    "layout",
    [
        f"{PIPELINE} batch.micro=1 execution_mode.recompute=false batch.device_iterations=4",
        f"{PIPELINE} batch.micro=2 execution_mode.schedule=grouped {OFFLOAD}",
        f"{PIPELINE} batch.micro=4 execution_mode.schedule=sequential infeed=single_host",
        "infeed.parallelism=3",
        "execution_mode=pipeline execution_mode.stages=1",
        "execution_mode=pipeline execution_mode.stages=3 batch.micro=4 infeed=partitioned",
        "execution_mode=pipeline hardware=ipu_pod4 hardware.simulate=true batch.micro=2",
        "execution_mode=phased hardware=ipu_pod4 hardware.simulate=true batch.micro=8",
        "execution_mode=sharded hardware=tpu_v5e_8 hardware.simulate=true infeed=per_core",
        f"execution_mode=fsdp batch.replicas=4 {OFFLOAD}",
        f"batch.micro=8 execution_mode.recompute=true {OFFLOAD} batch.device_iterations=3",
        "hardware.hosts=2 hardware.assignment=[[[1,1]],[[0,0]],[[1,0]],[[0,1]]]",
    ],
)
def test_a_users_layered_task_follows_one_device(layout, reference):
    folder = train(*LAMB, *layout.split())
    assert_same_losses(folder, reference(*LAMB))
    assert column(folder, "eval_rejoined") == [1]
    expected = saved_arrays(reference(*LAMB))
    for name, array in saved_arrays(folder).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5)


@pytest.mark.parametrize("mode", ["pipeline", "phased"])
def test_dynamic_loss_scaling_in_float16(mode, reference):
    half = ("precision=float16", "schedule.loss_scale={dynamic:true,value:64}")
    folder = train(*LAMB, *half, f"execution_mode={mode}", "batch.micro=8")
    assert column(folder, "loss") == pytest.approx(column(reference(*LAMB), "loss"), abs=0.02)


def test_a_pipeline_on_four_devices_resumes_on_one(reference):
    folder = train(
        *LAMB,
        "execution_mode=pipeline",
        "execution_mode.stages=4",
        "train.steps=5",
        "eval.max_examples=0",
    )
    assert_same_losses(train(*LAMB, folder=folder), reference(*LAMB))


def stored_kernels(*layout):
    state = workload(*STACK, *layout).traced.shapes
    return state.trained["layers"]["kernel"], jax.tree.leaves(state.optimizer["layers"])[-1]


def test_each_mode_stores_what_it_says():
    weight, _ = stored_kernels("execution_mode=pipeline", "execution_mode.layers_per_stage=[1,3,1]")
    assert weight.sharding.shard_shape(weight.shape) == (3, 16, 16)
    for array in stored_kernels("execution_mode=fsdp", "batch.replicas=4"):
        assert array.sharding.shard_shape(array.shape) == (5, 4, 16)
    assert {x.sharding.memory_kind for x in stored_kernels("execution_mode=phased")} == {
        "pinned_host"
    }
    assert [x.sharding.memory_kind for x in stored_kernels(OFFLOAD)] == ["device", "pinned_host"]


@pytest.mark.slow
def test_interleaving_and_recomputing_each_hold_fewer_activations():
    def temporary_bytes(schedule, recompute):
        loaded = workload(
            *STACK,
            f"execution_mode={{schedule:{schedule},recompute:{recompute}}}",
            "execution_mode=pipeline",
            "batch.micro=1",
            "batch.accumulation=64",
        )
        return loaded.traced.compiled("train").memory_analysis().temp_size_in_bytes

    grouped = temporary_bytes("grouped", "true")
    assert temporary_bytes("interleaved", "true") < grouped / 2
    assert grouped < temporary_bytes("grouped", "false")


def test_each_stage_moves_by_its_planned_factors():
    def plan_and_change(*scaling):
        loaded = workload(
            *STACK,
            "execution_mode=pipeline",
            "execution_mode.layers_per_stage=[2,1,2]",
            "optimizer=sgd",
            "optimizer.dampening=0.5",
            *scaling,
        )
        runner, batch = loaded.runner, loaded.runner.place(loaded.build(range(1)))
        runner.initialize({})
        start = runner.export()
        # The first step moves nothing, so the second meets the same gradient.
        runner.advance(batch, [0], [1])
        runner.advance(batch, [1], [1])
        return loaded.plan, {name: x - start[name] for name, x in runner.export().items()}

    _, plain = plan_and_change()
    plan, scaled = plan_and_change(
        "execution_mode={scale_learning_rate:true,scale_momentum:true,dampening_offset:0.4}"
    )
    stages = plan.to_json()["stages"]
    gains = [s["rate_factor"] * (1 - s["dampening"]) * (1 + s["momentum"]) for s in stages.values()]
    expected = np.array(gains) / gains[-1]
    assert expected[0] == pytest.approx(0.25 * 0.4 * 1.99 / 1.9)

    def ratio(name, index=...):
        return np.linalg.norm(scaled[name][index]) / np.linalg.norm(plain[name][index])

    measured = [ratio("trained.layers.kernel", layer) for layer in range(5)]
    np.testing.assert_allclose(measured, expected[[0, 0, 1, 2, 2]], rtol=1e-3)
    assert ratio("trained.embed.") == pytest.approx(1)  # tied, so it counts at the last stage


def test_flops_equal_the_closed_formula():
    layers, length, width, masked, words = 4, 16, 16, 2, 64
    layer = 24 * length * width**2 + 4 * length**2 * width
    embedding = 2 * length * 2 * width
    heads = 2 * masked * width * (length + width + words) + 2 * width * (width + 2)
    loaded = workload(*BERT, "execution_mode.recompute=true", "hardware.peak_tflops=1e-3")
    assert loaded.traced.flops_per_example == 3 * (layers * layer + embedding + heads)
    figures = loaded.efficiency(examples_per_second=100)
    assert figures["flops_utilization"] == pytest.approx(figures["tflops_per_second"] / 1e-3)
