import pytest

from launcher.config.values import format_value
from launcher.trainer.plan.optimizer import weight_stages
from tests.helpers import oracle, plan, problems

PART_NAMES = {
    "word_embedding": "word_embedding",
    "embedding_rest": "input_embedding",
    "cls": "mlm_transform",
    "mlm": "mlm_head",
    "nsp": "nsp_head",
    "squad": "span_head",
}


def case_and_overrides(name):
    reference = oracle("bert_synthetic_oracle.json")
    case = reference["placement_and_scaling"][name]
    options = reference["defaults"]["values"] | case["config"]
    mode = {"DEFAULT": "sharded"}.get(options["execution_mode"], options["execution_mode"].lower())
    keys = {
        "hardware": "ipu_pod64",
        "hardware.simulate": True,  # not all of these would suit PopART
        "execution_mode": mode,
        "optimizer": "sgd",
        "schedule": "constant",
        "task.model.num_layers": options["num_layers"],
        "schedule.learning_rate": options["learning_rate"],
        "optimizer.momentum": options["momentum"],
        "optimizer.dampening": options["dampening"],
        "batch.micro": options["batch_size"],
        "batch.accumulation": options["gradient_accumulation_factor"],
        "batch.replicas": options["replication_factor"],
    }
    if mode != "phased":
        counts = options["layers_per_ipu"]
        keys["execution_mode.layers_per_stage"] = counts if counts[1:] else counts[0]
        keys["execution_mode.first_layer_device"] = options["encoder_start_ipu"]
    if mode == "pipeline":
        keys["execution_mode"] = "pipeline"
        keys["execution_mode.scale_learning_rate"] = options["pipeline_lr_scaling"]
        keys["execution_mode.learning_rate_offset"] = options["pipeline_lr_scaling_offset"]
        # Upstream lets this pass without a momentum, and here a key that does nothing is refused.
        has_momentum = options["momentum"] > 0
        keys["execution_mode.scale_momentum"] = (
            options["pipeline_momentum_scaling"] and has_momentum
        )
        keys["execution_mode.momentum_offset"] = options["pipeline_momentum_scaling_offset"]
        keys["execution_mode.dampening_offset"] = options["pipeline_dampening_scaling_offset"]
    overrides = [f"{key}={format_value(value)}" for key, value in keys.items()]
    if options["task"] == "SQUAD":
        overrides += ["task=squad"]
    return case, options, overrides


@pytest.mark.parametrize(
    "name",
    [
        "squad_default_offsets",
        "squad_head_scale_and_decay",
        "pretrain_tied_embedding_scale",
        "pretrain_start_1_own_dampening",
        "pretrain_start_0",
        "pretrain_start_3",
        "zero_momentum",
        "default_mode_ignores_scaling",
    ],
)
def test_stages_and_scaling_equal_the_oracle(name):
    case, options, overrides = case_and_overrides(name)
    made, expected = plan(*overrides), case["plan"]
    found = made.to_json()
    assert found["devices_needed"] == expected["ipus_needed"]
    assert found["devices_requested"] == expected["ipus_requested"]
    assert found["global_batch"] == expected["effective_batch"]
    assert found["layer_devices"] == expected["layer_ipu"]
    assert found["layer_stages"] == expected.get("layer_stage", [0] * options["num_layers"])
    assert len(found["stages"]) == expected.get("forward_stages_declared", 1)
    for block, location in expected["blocks"].items():
        part = found["parts"][PART_NAMES[block]]
        assert (part["device"], part["stage"]) == (location["ipu"], location.get("stage", 0))

    def values(stage, factor=1):
        row = found["stages"][str(stage)]
        return {
            "lr": row["learning_rate"] * factor,
            **{k: row[k] for k in ("momentum", "dampening")},
        }

    for stage, row in case["optimizer"].get("per_stage", {}).items():
        assert values(stage) == pytest.approx(row)
    table = dict(case["optimizer"]["special_tensors"]["Embedding/Embedding_Dict"])
    stage = weight_stages(made.config.task.parts, made.layout.placement)["word_embedding"]
    assert stage == table.pop("stage", 0)
    assert values(stage, options["projection_lr_scale"]) == pytest.approx(table)


def test_phases_equal_the_oracle():
    case, _, overrides = case_and_overrides("phased_plain")
    found, expected = plan(*overrides).to_json(), case["plan"]
    assert found["devices_needed"] == expected["ipus_needed"]
    assert found["devices_requested"] == expected["ipus_requested"]
    assert [[phase] for phase in found["layer_phases"]] == expected["phases"]["attention"]
    for block in ("word_embedding", "embedding_rest", "mlm", "nsp"):
        assert [found["parts"][PART_NAMES[block]]["phase"]] == expected["phases"][block]
    assert "different IPUs" in problems(*case_and_overrides("phased_odd_layers")[2])[0]


@pytest.mark.parametrize(
    ("overrides", "layer_devices", "replicas"),
    [
        ("", [0, 0, 0, 0, 1, 1, 1], 1),
        ("execution_mode.stages=3", [0, 0, 0, 1, 1, 2, 2], 1),
        ("execution_mode.layers_per_stage=3", [0, 0, 0, 1, 1, 1, 2], 1),
        ("execution_mode.first_layer_device=1", [1, 1, 1, 1, 2, 2, 2], 1),
        ("hardware=tpu_v5e_8", [0, 0, 1, 1, 2, 2, 3], 2),
        ("hardware=tpu_v5e_16 batch.replicas=8", [0, 0, 0, 0, 1, 1, 1], 8),
        ("hardware=ipu_pod4", [2, 2, 2, 2, 3, 3, 3], 1),
    ],
)
def test_layers_are_balanced_over_what_the_hardware_has(overrides, layer_devices, replicas):
    found = plan("execution_mode=pipeline", "task.model.num_layers=7", *overrides.split()).to_json()
    assert (found["layer_devices"], found["batch"]["replicas"]) == (layer_devices, replicas)


def test_only_an_ipu_sends_the_heads_back():
    parts = plan("execution_mode=pipeline").to_json()["parts"]
    assert [part["device"] for part in parts.values()] == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(("schedule", "share"), [("interleaved", 3 / 16), ("sequential", 3 / 4)])
def test_idle_share(schedule, share):
    keys = f"execution_mode={{stages:4,schedule:{schedule}}}"
    made = plan("execution_mode=pipeline", keys, "task.model.num_layers=4", "batch.accumulation=13")
    assert made.layout.idle_share == share


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            "execution_mode.layers_per_stage=[2,3]",
            "sums to 5, but task.model.num_layers=2; use [1,1]",
        ),
        ("execution_mode.layers_per_stage=0", "layers_per_stage=0: should be greater"),
        ("execution_mode.stages=3", "use at most 2"),
        ("execution_mode.scale_momentum=true", "add optimizer=sgd"),
        ("execution_mode.learning_rate_offset=0.5", "does nothing without"),
        ("task=line", "declares no parts"),
        ("hardware=tpu_v4_8 batch.replicas=3 execution_mode.stages=2", "needs 6 devices"),
        ("hardware=ipu_pod4 batch.replicas=2", "use batch.replicas=1, or 8 IPUs"),
        ("hardware=tpu_v5e_8 hardware.topology=3x5", "is no v5e slice"),
        ("hardware=tpu_v5e_16 hardware.hosts=2", "makes it 4"),
        ("hardware.assignment=[[[0,0],[0,0]]]", "2 times"),
        ("hardware.assignment=[[[0,0],[1,0]]]", "no device [1,0]"),
        ("hardware.assignment=[[[0,0]]] execution_mode.stages=2", "of 2 each"),
        ("batch.replicas=100000", "past the limit"),
    ],
)
def test_an_impossible_placement_is_refused(overrides, words):
    (problem,) = problems("execution_mode=pipeline", *overrides.split())
    assert words in problem


def test_open_replicas_are_spread_over_all_hosts():
    assert plan("hardware=tpu_v5e_16", "batch.global_size=1000").layout.batch.replicas == 8
    assert "batch.global_size=14" in problems("hardware.hosts=2", "batch.global_size=15")[0]
    assert "infeed=per_host" in problems("hardware=tpu_v5e_16", "infeed=partitioned")[0]


def test_a_pipeline_on_part_of_a_slice_is_refused_with_one_that_fills_it():
    words = ("hardware=tpu_v5e_16", "execution_mode=pipeline", "task.model.num_layers=4")
    (problem,) = problems(*words, "execution_mode.layers_per_stage=[2,1,1]")
    assert "layers_per_stage=[2,1,1,0]' and batch.replicas=4" in problem
    assert (
        plan(*words, "execution_mode.layers_per_stage=[2,1,1,0]").layout.machine.devices_needed
        == 16
    )


def test_off_an_ipu_all_embeddings_are_on_the_first_device():
    parts = plan(
        "execution_mode=pipeline", "execution_mode.first_layer_device=3"
    ).layout.placement.parts
    assert parts["word_embedding"].device == parts["input_embedding"].device == 0


def test_measuring_the_input_needs_no_device():
    assert plan("hardware=gpu", "infeed.benchmark_only=true").layout.machine.platform == "cpu"
