import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

from launcher.experiment.origin import Origin
from launcher.launch.points import Planner
from launcher.tasks.bert.vocabulary import SPECIAL_TOKENS
from launcher.trainer.checkpoints.weight_files import read_weights
from tests.helpers import (
    LINE,
    SMALL_BERT,
    column,
    data_problems,
    needs,
    oracle,
    plan,
    prepared_task,
    problems,
    saved_arrays,
    shared,
    train,
    workload,
)

GRAPHCORE = (
    *("task.model.hidden_size=16", "task.model.vocab_size=200", "task.model.num_layers=1"),
    *("task.model.attention_bias=false", "task.data=generated", "task.sequence_length=16"),
)
RANDOM = np.random.default_rng(0)


def write_onnx(name, tensors):
    initializers = [onnx.numpy_helper.from_array(x, name) for name, x in tensors.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], initializers)), name)


def graphcore_tensors():
    rows = oracle("bert_synthetic_oracle.json")["weights"]["pretraining"]["tensors"]
    return {name: RANDOM.normal(size=shape).astype(np.float16) for name, shape, _ in rows}


def test_packed_and_standard_float16_are_told_apart():
    found = read_weights(shared("packed_fp16_checkpoint.onnx"))
    for number, entry in enumerate(oracle("packed_fp16_checkpoint.json")["tensors"]):
        values = ((number + np.arange(np.prod(entry["shape"]))) % 17 - 8) / 16
        assert np.array_equal(found[entry["name"]], values.reshape(entry["shape"]))

    halves = np.float16([1, -2, 3])
    odd = onnx.TensorProto(name="odd", dims=[3], data_type=onnx.TensorProto.FLOAT16)
    odd.int32_data.extend(np.append(halves, np.float16(0)).view("<i4"))
    standard = onnx.helper.make_tensor("standard", onnx.TensorProto.FLOAT16, [3], halves)
    graph = onnx.helper.make_graph([], "g", [], [], [odd, standard])
    onnx.save(onnx.helper.make_model(graph), "a.onnx")
    assert [x.tolist() for x in read_weights(Path("a.onnx")).values()] == [[1, -2, 3]] * 2


def test_graphcores_pretraining_reaches_both_tasks():
    write_onnx("model.onnx", tensors := graphcore_tensors())
    whole = workload(*GRAPHCORE, "task.init_from=model.onnx").pretrained_weights
    assert (len(whole.loaded), whole.new, whole.left_over) == (len(tensors), [], [])
    tuned = workload(*GRAPHCORE, "task=squad", "task.init_from=model.onnx").pretrained_weights
    assert np.array_equal(
        tuned.loaded["word_embedding.table"], tensors["Embedding/Embedding_Dict"].T
    )
    assert np.array_equal(tuned.loaded["layers.0.ff_out.kernel"], tensors["Layer0/FF/2/W"])
    assert tuned.describe().endswith(
        "15 tensors loaded, 2 new (span_head.kernel, span_head.bias), 9 left over (mlm_head.*, "
        "mlm_transform.*, nsp_head.*)"
    )


@pytest.mark.slow
def test_a_tensorflow_checkpoint_loads_as_upstream_maps_it():
    needs("tensorflow")
    expected, tensors = graphcore_tensors(), {"global_step": np.array(7)}
    names = oracle("bert_synthetic_oracle.json")["tf_name_map"]["PRETRAINING"]
    for name, theirs in names.items():
        if (tensor := expected.get(theirs)) is not None:
            third = [word in name for word in ("query", "key", "value")]
            tensor = np.split(tensor, 3, axis=1)[third.index(True)] if any(third) else tensor
            tensor = tensor.T if name.endswith(("word_embeddings", "output_weights")) else tensor
            tensors[name] = np.ascontiguousarray(tensor, np.float32)
    safetensors.numpy.save_file(tensors, "plain")
    program = (
        "import tensorflow as tf, safetensors.numpy as s; x = s.load_file('plain');"
        "tf.compat.v1.train.Saver({n: tf.Variable(x[n]) for n in x})"
        ".save(None, 'google/bert_model.ckpt')"
    )
    Path("google").mkdir()
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 200, "hidden_act": "gelu"}
    Path("google/bert_config.json").write_text(json.dumps(sizes))
    write_onnx("model.onnx", expected)

    found = prepared_task("task.init_from=google/bert_model.ckpt", "task.data=generated")
    wanted = prepared_task(*GRAPHCORE, "task.init_from=model.onnx").imported[1]
    assert found.task.sizes.hidden_size == 16
    assert found.imported[1].keys() ^ wanted.keys() == {"global_step", "mlm_head.bias"}
    for name in wanted.keys() - {"mlm_head.bias"}:
        assert np.array_equal(found.imported[1][name], wanted[name]), name


def test_our_own_names_load_from_onnx_and_from_bfloat16_shards():
    names = list(workload(*LINE[2:]).traced.parameters.named_shapes().items())
    tensors = {name: np.full(shape, 0.5, np.float32) for name, shape in names}
    write_onnx("own.onnx", tensors)
    Path("shards").mkdir()
    for number, name in enumerate(tensors, 1):
        shard = {name: tensors[name].astype(ml_dtypes.bfloat16)}
        safetensors.numpy.save_file(shard, f"shards/model-{number}-of-{len(tensors)}.safetensors")
    for source in ("own.onnx", "shards"):
        folder = train(
            *LINE[2:], f"task.init_from={source}", "train.steps=1", "schedule.learning_rate=0"
        )
        saved = saved_arrays(folder)
        assert all((saved[f"trained.model.{name}"] == 0.5).all() for name in tensors)
        report = json.loads((folder.path / "init_from.json").read_bytes())
        assert (report["loaded"], report["new"]) == (list(tensors), [])


@pytest.mark.slow
def test_a_run_hands_on_its_weights_sizes_and_vocabulary():
    Path("pairs.tsv").write_text("".join(f"{n % 2}\t1\t2\tword {n}\tother\n" for n in range(16)))
    data = ("task=mrpc", "task.eval_files=pairs.tsv", "task.sequence_length=16")
    first = train(
        *(*data, "task.train_files=pairs.tsv", "task.model.hidden_size=16", "train.steps=3"),
        *("task.host_embedding=all", "task.model.init_std=0.3"),
    )
    assert not any("word_embedding" in name or "positions" in name for name in saved_arrays(first))
    scoring = (*data, f"task.init_from={first.path}", "inference.enabled=true")
    # Wherever the tables are looked up, the model is the same.
    for lookup in ("none", "words", "merged"):
        again = train(*scoring, f"task.host_embedding={lookup}")
        assert column(again, "eval_loss") == pytest.approx(column(first, "eval_loss"), abs=1e-6)
        assert (again.path / "vocab.txt").read_bytes() == (first.path / "vocab.txt").read_bytes()
    notes = plan(
        *data[::2], f"task.init_from={first.checkpoint(3)}", "task.model.num_heads=4"
    ).notes
    assert "task.model.hidden_size=16" in notes[0]
    assert "task.model.num_heads=4 (there 2)" in notes[1]


def test_a_file_that_repeats_a_default_keeps_it():
    write_onnx("model.onnx", {})
    Path("config.json").write_text('{"num_hidden_layers": 6, "hidden_size": 64}')
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/two.yaml").write_text("task: {init_from: ., model: {num_layers: 2}}")
    model = Planner(Origin(str(Path.cwd()), ("mine",))).plan(["experiment=two"]).config.task.model
    assert (model.num_layers, model.hidden_size) == (2, 64)


def test_other_host_tables_count_as_other_data():
    Path("pairs.tsv").write_text("1\t1\t2\ta\tb\n")
    Path("vocab.txt").write_text("\n".join(SPECIAL_TOKENS))
    words = ("task=mrpc", "task.train_files=pairs.tsv", "task.host_embedding=words")
    entries = []
    for value in (1, 2):
        write_onnx("model.onnx", {"word_embedding.table": np.full((5, 128), value, np.float32)})
        entries.append(prepared_task(*words, "task.init_from=model.onnx").cache.entries)
    assert entries[0] != entries[1]


def test_bad_weights_are_named():
    write_onnx("model.onnx", {"Layer0/FF/1/W": np.zeros((16, 3)), "Embedding/Beta": np.zeros(16)})
    words = (*SMALL_BERT, "task.init_from=model.onnx")
    assert (
        "model.onnx: its layers.0.ff_in.kernel has shape [16, 3], and the model needs [16, 64]"
        in (data_problems(*words))
    )
    spared = workload(*words, "task.init_except=layers.*").pretrained_weights
    assert (list(spared.loaded), spared.left_over) == (
        ["input_embedding.norm.bias"],
        ["layers.0.ff_in.kernel"],
    )
    Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:-9])
    assert "model.onnx: is damaged or cut short" in data_problems(*words)
    write_onnx("model.onnx", {"Embedding/Embedding_Dict": np.zeros((2048, 128))})
    assert "no vocab.txt lies with task.init_from" in data_problems("task.init_from=model.onnx")
    assert "no such file or folder" in problems("task.init_from=./nowhere")[0]
    Path("empty").mkdir()
    assert "is no run, and no safetensors" in problems("task.init_from=empty")[0]
    Path("config.json").write_text('{"model_type": "roberta"}')
    assert "model_type=roberta" in problems("task.init_from=.")[0]
