import pytest

from tests.helpers import STACK, plan, problems

IPU = "hardware=ipu_pod16"
PIPELINE = "execution_mode=pipeline"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("precision=bfloat16", "an IPU has no such type"),
        ("batch.replicas=3", "use 2 or 4"),
        (f"{PIPELINE} batch.accumulation=10", "need 11 micro batches"),
        (f"{PIPELINE} batch.accumulation=1 batch.device_iterations=10", "need 11 micro batches"),
        (f"{PIPELINE} batch.accumulation=2 batch.device_iterations=99", "need 11 micro batches"),
        (f"{PIPELINE} batch.device_iterations=11", "optimizer.clip_norm=1.0"),
        (f"{PIPELINE} inference.enabled=true batch.accumulation=5", "5 micro batches for 6 stages"),
        (f"{PIPELINE} execution_mode.first_layer_device=3", "stage 1 holds nothing"),
        (f"{PIPELINE} execution_mode.layers_per_stage=[1,0,1]", "stage 3 holds nothing"),
        (f"{PIPELINE} execution_mode={{first_layer_device:0,stages:1}}", "needs two IPUs"),
        (f"{PIPELINE} execution_mode.heads_return=false", "only one IPU"),
        (f"{PIPELINE} +task.parts.ties.nsp_head=input_embedding", "different IPUs"),
        (f"{PIPELINE} execution_mode.schedule=grouped", "PopART has only its own"),
        (f"{PIPELINE} hardware.memory_proportion=[0.1,0.2,0.3]", "a replica has 4 IPUs"),
        ("execution_mode=phased hardware.io_tiles=30", "an even 32 or more"),
        ("execution_mode=phased hardware.io_tiles=33", "an even 32 or more"),
        ("execution_mode=phased hardware.batch_slices=3", "does not divide batch.micro=16"),
        ("execution_mode=phased task=fastspeech2 hardware.split_layers=true", "offers no slices"),
        (
            "execution_mode=phased task=mrpc task.host_embedding=words hardware.embedding_slices=2",
            "the word table is on the host",
        ),
        (
            "execution_mode=phased hardware.attention_slices=3 hardware.feed_forward_slices=2",
            "does not divide task.model.num_heads=2",
        ),
        ("task=mrpc execution_mode.length_buckets=[16]", "graph has one length"),
        ("execution_mode=fsdp", "hardware.shard_weights"),
        ("hardware.assignment=[[[0,1]]]", "chooses the IPUs itself"),
        ("precision=float16 schedule.loss_scale.dynamic=true", "cannot skip a step"),
        ("hardware.stochastic_rounding=true", "does nothing with precision=float32"),
        ("task=squad hardware.projection_slices=2", "does nothing without task.parts.ties"),
        ("hardware.shard_optimizer=true", "does nothing with one replica"),
        ("optimizer=sgd optimizer.momentum=0 hardware.half_optimizer_state=true", "has no state"),
        ("hardware.constant_weights=false", "does nothing without inference"),
    ],
)
def test_what_popart_would_refuse_or_ignore(overrides, words):
    (problem,) = problems(IPU, *overrides.split())
    assert words in problem


@pytest.mark.parametrize(
    ("overrides", "micro", "accumulation"),
    [("", 16, 11), ("batch.global_size=64", 4, 16), ("inference.enabled=true", 16, 6)],
)
def test_open_factors_of_the_batch_fill_the_pipeline(overrides, micro, accumulation):
    batch = plan(IPU, PIPELINE, *overrides.split()).layout.batch
    assert (batch.micro, batch.accumulation) == (micro, accumulation)


def test_a_task_with_one_part_before_its_layers_leaves_no_ipu_empty():
    assert plan(*STACK, "hardware=ipu_pod4", PIPELINE).to_json()["layer_devices"] == [1, 1, 2, 2, 3]


def test_too_few_ipus_do_not_hide_the_other_problems():
    found = problems("hardware=ipu_pod4", "batch.replicas=5")
    assert ["needs 5 devices" in each for each in found] == [False, True]


def test_half_precision_gets_a_fixed_loss_scale():
    scale = plan(IPU, "precision=float16").loss_scale
    assert (scale.dynamic, scale.value) == (False, 128)


@pytest.mark.parametrize(
    ("overrides", "changing"),
    [
        ("", ["learning rate"]),
        ("schedule=constant", []),
        ("schedule=piecewise schedule.table={0:0.1,20:0.2}", []),
        ("schedule=piecewise schedule.table={0:0.1,25:0.2}", ["learning rate"]),
        ("schedule=constant schedule.loss_scale.table={0:2,7:4}", ["loss scale"]),
    ],
)
def test_the_plan_says_what_changes_inside_a_call(overrides, changing):
    notes = plan(IPU, "batch.device_iterations=10", *overrides.split()).notes
    assert [note.partition(" changes")[0][4:] for note in notes if "inside" in note] == changing
    assert not any("second graph" in note for note in notes)


def test_the_plan_says_when_calls_are_cut_short():
    notes = plan(IPU, "batch.device_iterations=4").notes
    assert any(note.startswith("eval.every_steps: no multiple") for note in notes)


def test_a_simulation_runs_a_layout_that_popart_would_not_and_says_so():
    notes = plan(IPU, "batch.replicas=3", "hardware.simulate=true").notes
    assert any(note.startswith("only a simulation can run this: batch.replicas") for note in notes)
