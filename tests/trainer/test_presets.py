import json
import re
from pathlib import Path

import numpy as np
import pytest

from launcher.cli import convert
from launcher.config.values import lookup
from launcher.errors import InputError
from launcher.experiment.origin import Origin
from launcher.launch.points import Planner
from launcher.trainer.data.task_data import data_for_shapes
from launcher.trainer.plan.optimizer import weight_stages
from launcher.trainer.plan.schedules import Length
from launcher.trainer.presets import bert_options, fastspeech2
from launcher.trainer.runners.parameters import Parameters
from tests.helpers import ROOT, column, composer, launcher, oracle, problems, shared, train
from tests.trainer.plan.test_placement import PART_NAMES

BERT_PRESETS = [
    *("demo", "demo_pingpong", "mlm_nsp_base_128_inference", "mlm_nsp_large_384_inference"),
    *("pretrain_base_128", "pretrain_large_384", "pretrain_large_384_pingpong", "squad_base_128"),
    *("squad_base_128_inference", "squad_large_128_inference", "squad_large_128_pingpong_rws"),
    "squad_large_384",
]
ALL_PRESETS = [*BERT_PRESETS, "fastspeech2"]
RECORDS = "pretraining/sample_seq128_mask20_dup6.bin"


def file_of(preset):
    """A shared preset's name, or the content of one."""
    if isinstance(preset, str):
        return shared(
            f"{'fastspeech2' if preset == 'fastspeech2' else 'bert'}_presets/{preset}.json"
        )
    file = Path(f"preset-{len(list(Path().iterdir()))}.json").absolute()
    file.write_bytes(preset if isinstance(preset, bytes) else json.dumps(preset).encode())
    return file


def planned(preset, *overrides):
    planner = Planner(Origin(str(Path.cwd())), is_dry_run=True)
    planner.composer = composer()
    return planner.plan([f"preset={file_of(preset)}", *overrides])


def parameter_count(plan):
    return Parameters(data_for_shapes(plan).task, plan.config.task).count


def assert_planned_as(plan, expected):
    found = plan.to_json()
    batch, parts = found["batch"], found["parts"]
    assert (plan.is_inference, found["global_batch"]) == (
        expected["inference"],
        expected["effective_batch"],
    )
    assert (found["devices_needed"], found["devices_requested"]) == (
        *(expected["ipus_needed"], expected["ipus_requested"]),
    )
    assert list(batch.values()) == [
        expected[key] for key in ("micro_batch", "accumulation", "replicas", "batches_per_step")
    ]
    if phases := expected.get("phases"):
        assert found["layer_phases"] == [each[0] for each in phases["attention"]]
        for block in phases.keys() & PART_NAMES.keys():
            assert parts[PART_NAMES[block]]["phase"] == phases[block][0]
        return
    assert found["layer_devices"] == expected["layer_ipu"]
    assert found["layer_stages"] == expected.get("layer_stage", [0] * len(expected["layer_ipu"]))
    for block in expected["blocks"].keys() - {"output"}:
        location, part = expected["blocks"][block], parts[PART_NAMES[block]]
        assert (part["device"], part["stage"]) == (location["ipu"], location.get("stage", 0))
    assert parameter_count(plan) == expected["parameter_count"]


def assert_scheduled_as(plan, expected):
    updates = plan.layout.batch.device_iterations
    schedules = plan.schedules(Length(10**9, expected["steps_per_epoch"] * updates))
    for step, _, rate, scale, *_ in expected["rows"]:
        for update in (step * updates, (step + 1) * updates - 1):
            assert (schedules.learning_rate(update), schedules.loss_scale(update)) == (rate, scale)


@pytest.mark.parametrize("name", BERT_PRESETS)
def test_a_bert_preset_plans_to_its_oracle(name):
    plan, expected = planned(name), oracle("bert_presets_oracle.json")["presets"][f"{name}.json"]
    assert_planned_as(plan, expected["plan"])
    pod = next(size for size in (4, 16, 64) if size >= expected["plan"]["ipus_requested"])
    assert plan.config.hardware.devices_per_host == pod
    assert bool(plan.validation) == ("validation_plan" in expected)
    if plan.validation:
        assert_planned_as(plan.validation, expected["validation_plan"])
    if plan.is_inference:
        return

    assert_scheduled_as(plan, expected["schedule"])
    stages, wanted, own = plan.to_json()["stages"], expected["optimizer"], plan.config.optimizer
    assert (own.velocity_scaling, own.weight_decay) == (
        wanted["velocity_scaling"],
        wanted["weight_decay"],
    )
    assert (own.reduction, own.clip_norm, plan.config.precision) == ("sum", None, "float16")
    rows = wanted.get("per_stage") or {"0": wanted}
    table_stage = weight_stages(plan.config.task.parts, plan.layout.placement)["word_embedding"]
    if table := wanted.get("special_tensors", {}).get("Embedding/Embedding_Dict"):
        rows |= {str(table_stage): table}
    for number, row in rows.items():
        found = [stages[number][key] for key in ("learning_rate", "momentum", "dampening")]
        assert found == pytest.approx([row["lr"], row["momentum"], row["dampening"]])


def test_the_synthetic_cases_plan_to_their_oracle():
    reference = oracle("bert_synthetic_oracle.json")
    for name, case in reference["placement_and_scaling"].items():
        if "ipus_needed" in case.get("plan", {}) and "quirk" not in name:
            assert_planned_as(planned(case["config"], "hardware.simulate=true"), case["plan"])
    for name, case in reference["schedules"].items():
        if "rows" in case.get("schedule", {}):
            assert_scheduled_as(planned(case["config"]), case["schedule"]), name


def test_fastspeech2s_preset_plans_to_its_oracle():
    plan, expected = planned("fastspeech2"), oracle("fastspeech2_oracle.json")
    found, wanted = plan.to_json(), expected["preset_plan"]
    assert (found["devices_needed"], found["global_batch"]) == (
        wanted["ipus"],
        wanted["effective_batch"],
    )
    assert plan.config.train.steps == wanted["updates_total"]
    assert found["layer_devices"] == [0, 1, 1, 1]
    assert [part["stage"] for part in found["parts"].values()] == [0, 0, 1, 1]
    assert parameter_count(plan) == expected["preset_model"]["trainable_parameters"] == 29_552_579
    for name, case in expected["schedules"]["cases"].items():
        if "quirk" not in name:
            rate = planned(case["options"]).schedules(Length(10**6, 1)).learning_rate
            steps, rates = zip(*case["rows"], strict=True)
            assert list(map(rate, steps)) == pytest.approx(rates, rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("hardware", ["cpu", "gpu", "tpu_v4_8", "tpu_v5e_8"])
def test_every_preset_plans_on_other_hardware_at_its_own_batch(hardware):
    for name in ALL_PRESETS:
        plan = planned(name, f"hardware={hardware}")
        assert plan.layout.batch == planned(name).layout.batch
    listed = next(
        x for x in planned("squad_base_128", f"hardware={hardware}").notes if "not applied on" in x
    )
    assert {"stochastic_rounding", "no_outlining", "layers_per_ipu"} <= set(re.split(",? ", listed))


@pytest.mark.parametrize("name", ALL_PRESETS)
def test_a_converted_preset_gives_the_same_config(name, capsys):
    convert.main([str(file_of(name))])
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/converted.yaml").write_text(capsys.readouterr().out)
    plan = planned(name)
    vocabulary = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"
    for file in map(Path, plan.context.missing_files):
        file.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{file}.index" if file.suffix == ".ckpt" else file).write_text(vocabulary)
        (file.parent / "bert_config.json").write_text('{"hidden_act": "relu"}')
    config = Planner(Origin(str(Path.cwd()), ("mine",))).plan(["experiment=converted"]).config
    assert config.to_values() == plan.config.to_values() | {"preset": None}


def test_every_upstream_option_has_a_key_and_a_row_in_the_manual():
    manual = (ROOT / "docs" / "presets.md").read_text()
    sections = manual.partition("## BERT's options")[2].split("## FastSpeech2's options")
    tables = bert_options.OPTIONS, fastspeech2.OPTIONS
    files = "bert_synthetic_oracle.json", "fastspeech2_oracle.json"
    choices = [
        ["task=squad", "optimizer=sgd", "schedule=piecewise"],
        ["task=bert_pretraining", "optimizer=lamb", "schedule=exponential"],
        ["task=fastspeech2"],
    ]
    configs = [
        composer().compose([*x, "hardware=ipu_pod4", "execution_mode=pipeline"], [])
        for x in choices
    ]
    for table, file, section in zip(tables, files, sections, strict=True):
        upstream = oracle(file)["defaults"]["values"]
        keyless = {name for name in upstream if table[name].key is None}
        assert keyless <= {"scheduler", "recomputation_mode"}
        for name in upstream.keys() - keyless - {"loss_scaling"}:
            assert table[name].default == upstream[name], name
        rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]
        for name, option in table.items():
            (keys,) = [keys for names, keys in rows if f"`{name}`" in names]
            assert f"`{option.key}`" in keys if option.key else "none" in keys, name
            assert not option.key or any(lookup(x, option.key, ...) is not ... for x in configs)


def test_the_command_line_beats_the_preset_which_beats_the_defaults():
    words = (
        "batch.replicas=2",
        "train.steps=7",
        "schedule.table={0:0.5}",
        "task.model.dropout=0.3",
    )
    config = planned("squad_base_128", *words).config
    assert (config.train.steps, config.train.epochs, config.schedule.table) == (7, None, {0: 0.5})
    assert (config.task.model.dropout, config.task.model.num_layers) == (0.3, 12)
    assert (config.seed, config.hardware.devices_per_host) == (1984, 64)


@pytest.mark.parametrize(
    ("name", "override", "dropped"),
    [
        ("squad_large_384", "optimizer=adamw", "with optimizer=adamw: velocity_scaling"),
        ("squad_large_384", "optimizer=lamb", "pipeline_momentum_scaling"),
        ("squad_large_384", "schedule=cosine", "lr_schedule_by_step"),
        ("squad_large_384", "execution_mode=replicated", "validation_config.layers_per_ipu"),
        ("squad_large_384", "task.data=generated", "tf_checkpoint"),
        ("squad_large_384", "task=mrpc", "task=mrpc"),
        ("squad_base_128", "inference.enabled=true", "in inference: "),
        ("squad_base_128", "checkpoint.keep_last=0", "epochs_per_save"),
        ("squad_base_128", "task/model=tiny", "num_layers"),
        ("squad_base_128", "seed=1", "in validation: no_drop_remainder, steps_per_log"),
        ("demo_pingpong", "execution_mode=pipeline", "embedding_serialization_vocab_steps"),
        ("fastspeech2", "schedule=constant", "decay_steps"),
        ("fastspeech2", "execution_mode=phased", "pipeline_schedule"),
    ],
)
def test_what_another_choice_leaves_out_is_listed(name, override, dropped):
    assert any(dropped in note and "not applied" in note for note in planned(name, override).notes)


def test_a_typed_rate_is_never_overruled_in_silence():
    with pytest.raises(InputError, match=r"learning_rate: does nothing.*'~schedule.table'"):
        planned("squad_base_128", "schedule.learning_rate=0.1")
    plan = planned("squad_base_128", "schedule.learning_rate=0.1", "~schedule.table")
    assert plan.schedules(Length(9, 3)).learning_rate(8) == 0.1


def test_a_presets_training_is_scored_on_request():
    assert planned("squad_base_128", "eval.every_steps=9").config.eval.max_examples is None


def test_later_spellings_and_units():
    preset = {
        **{"micro_batch_size": 2, "device_iterations": 10, "global_batch_size": 64},
        **{"training_steps": 6, "steps_per_save": 3, "optimizer": "LAMB_NO_BIAS"},
        **{"learning_rate_function": "Linear", "learning_rate": 0.5, "lr_warmup_steps": 2},
        **{"lr_steps_per_decay_update": 3, "layers_per_ipu": 1, "execution_mode": "pipeline"},
    }
    plan = planned(preset)
    assert (plan.layout.batch.accumulation, plan.config.train.steps) == (32, 60)
    assert (plan.config.checkpoint.every_steps, plan.config.optimizer.bias_correction) == (
        30,
        "none",
    )
    assert plan.config.schedule.table == pytest.approx({0: 1e-7, 10: 0.5, 20: 0.5, 50: 1e-7})
    assert (plan.context.warnings, plan.to_json()["layer_devices"]) == ([], [2, 3])


@pytest.mark.parametrize("length", [{"epochs": 3}, {"training_steps": 60}])
@pytest.mark.parametrize(
    ("warmup", "rise_every", "fall_every"), [(10, 1, 1), (14, 4, 7), (0, 1, 3)]
)
def test_a_linear_schedule_gives_upstreams_rates(length, warmup, rise_every, fall_every):
    preset = {
        **{"task": "SQUAD", "device_iterations": 4, "learning_rate_function": "Linear", **length},
        **{"learning_rate": 0.5, "lr_warmup_steps": warmup},
        **{"lr_steps_per_warmup_update": rise_every, "lr_steps_per_decay_update": fall_every},
    }
    plan = planned(preset)
    rate = plan.schedules(Length.of(plan.config.train, 20 * 4)).learning_rate
    rise, fall = np.arange(0, warmup, rise_every), np.arange(warmup, 60, fall_every)
    rates = np.append(np.linspace(1e-7, 0.5, len(rise)), np.linspace(0.5, 1e-7, len(fall)))
    expected = rates[np.searchsorted(np.append(rise, fall), np.arange(240) // 4, "right") - 1]
    assert [rate(step) for step in range(240)] == pytest.approx(expected, rel=1e-6)
    for replaced in ("schedule.table={0:0.5}", "~schedule.table"):
        assert planned(preset, replaced).schedules(Length(240, 80)).learning_rate(239) == 0.5


@pytest.mark.parametrize(("replicas", "ipus"), [(16, 64), (32, 128), (64, 256)])
def test_a_large_preset_gets_the_pod_that_it_needs(replicas, ipus):
    preset = {
        **{"num_layers": 24, "encoder_start_ipu": 0, "layers_per_ipu": [3, 7, 7, 7]},
        **{"micro_batch_size": 8, "global_batch_size": 65536, "replication_factor": replicas},
        **{"pipeline": True, "training_steps": 7038, "batches_per_step": 1},
    }
    layout = planned(preset).layout
    assert (layout.machine.devices_per_host, layout.machine.devices_needed) == (ipus, ipus)
    assert layout.batch.accumulation == 65536 // (8 * replicas)


@pytest.mark.parametrize(
    ("preset", "mode"),
    [
        ({"execution_mode": "PIPELINE", "pipeline": False}, "sharded"),
        ({"execution_mode": "PHASED", "pipeline": False}, "phased"),
        ({"execution_mode": "PINGPONG", "virtual_graph": True}, "sharded"),
        ({"pipeline": True, "ping_pong": True}, "pipeline"),
    ],
)
def test_the_mode_follows_upstreams_flags(preset, mode):
    assert planned(preset).layout.mode == mode


def test_a_validation_may_have_another_mode():
    plan = planned({"ping_pong": True, "num_io_tiles": 32, "validation_config": {"pipeline": True}})
    assert (plan.layout.mode, plan.validation.layout.mode) == ("phased", "pipeline")
    assert plan.validation.to_json()["layer_devices"] == [2, 2]


def test_dead_and_misspelt_keys_get_a_warning():
    plan = planned("squad_large_128_inference")
    assert plan.config.task.lowercase
    assert plan.context.warnings == [
        "preset: do-lower-case is misspelt, and is read as do_lower_case"
    ]
    assert "custom_ops has no effect" in planned("demo_pingpong").context.warnings[1]


@pytest.mark.parametrize(
    ("preset", "words"),
    [
        ({"num_layer": 2}, "num_layer=2: is no known option; did you mean num_layers"),
        ({"batch_size": "many"}, 'batch_size="many": should be a valid integer'),
        ({"batch_size": 0}, "batch.micro=0: should be greater .*the preset's batch_size"),
        ({"learning_rate": float("nan")}, "learning_rate=NaN: should be a finite number"),
        ({"task": "NONSENSE"}, "PRETRAINING"),
        ({"layers_per_ipu": [1, 2]}, "sums to 3.*the preset's layers_per_ipu"),
        ({"batch_size": 1, "micro_batch_size": 2}, "contradicts"),
        ({"squeeze_model": True}, "encoder_start_ipu"),
        ({"validation_config": {"oops": 1}}, "validation_config.oops"),
        ({"vocab_size": 9, "warmup": 5, "epochs": 1}, "warmup=5"),
        (b'{"epochs": 1,\nseed: 2}', "line 2"),
        (b'{"epochs": 1, "epochs": 2}', "twice"),
        (b"[]", "one object"),
    ],
)
def test_a_bad_preset_is_refused(preset, words):
    with pytest.raises(InputError, match=words):
        planned(preset)


def test_a_presets_text_stays_text_however_it_was_saved():
    content = json.dumps({"input_files": ["${oc.env:HOME}"], "epochs": 3}, indent=1)
    plan = planned(content.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert plan.context.missing_files == [f"{Path.cwd()}/${{oc.env:HOME}}"]


def test_missing_files_are_listed_by_plan_and_stop_a_launch():
    preset = f"preset={file_of('squad_base_128')}"
    assert f"missing: {Path.cwd()}/data/squad/dev-v1.1.json" in launcher("plan", preset).stdout
    assert len(problems(preset)) == 5
    with pytest.raises(InputError, match="no file is at"):
        planned("demo", "task.train_files=typed.bin")


@pytest.mark.slow
def test_the_demo_preset_trains_on_the_sample_records():
    words = (f"preset={file_of('demo')}", f"task.train_files={shared(RECORDS)}", "hardware=cpu")
    folder = train(*words, "task.model.hidden_size=12", "train.epochs=4", "checkpoint.keep_last=0")
    losses = column(folder, "mlm_loss")
    assert (len(losses), sorted(losses, reverse=True)) == (4, losses)
