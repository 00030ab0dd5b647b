"""The decoder against Transformers', and the folders that `export --format hf` writes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from launcher.cli.main import run as command
from launcher.experiment.run import RunFolder
from launcher.tasks.causal_lm.packing import example_of
from launcher.tasks.causal_lm.sampling import continue_prompts
from launcher.tasks.target import Target
from launcher.trainer.checkpoints import weight_exports
from launcher.trainer.checkpoints.pretrained_weights import (
    PretrainedWeights,
    named_weights,
    read_tensors,
)
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.runners.protocol import Batch
from tests.helpers import (
    column,
    from_hub,
    launcher,
    only_run,
    plan,
    prepared_task,
    write_files,
)
from tests.peers.test_transformers import in_peer

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ("llama", "qwen2", "mistral")
IDS = np.random.default_rng(0).integers(3, 97, 25).tolist()
MESSAGES = [
    {"role": "user", "content": "Who wrote about barnacles?"},
    {"role": "assistant", "content": "Darwin did, at the café in 北京."},
]


def in_transformers(jobs, *words, **options):
    in_peer(Path(__file__).with_name("with_decoders.py"), json.dumps(jobs), *words, **options)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    jobs = {name: {"source": name, "ids": IDS, "gradients": True} for name in FAMILIES}
    jobs["smol"] = {"source": str(from_hub(SMOL)), "messages": MESSAGES, "gradients": True}
    in_transformers(jobs, "make", cwd=folder)
    return folder


def relative_gap(ours, theirs):
    return float(np.linalg.norm(np.ravel(ours - theirs)) / np.linalg.norm(np.ravel(theirs)))


def loaded(source, ids):
    """The model with the source's weights, and a batch of these ids."""
    words = "task=causal_lm", f"task.init_from={source}", "task.data=generated"
    data, program = prepared_task(*words), plan(*words).program
    parameters = Parameters(data.task, program.task)
    first = PretrainedWeights.match(*data.imported, parameters, program.task)
    assert first.new == first.left_over == []
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), parameters.shapes)
    fields = {name: x[None] for name, x in example_of([np.array(ids)], len(ids) - 1).items()}
    model = Model(data.task, parameters, program, training=False)
    return (
        model,
        parameters.overwritten(blank, first.loaded),
        Batch(fields, {}, np.zeros((1, 2), np.uint32), True),
    )


def logits_of(model, weights, batch):
    model.target = Target(is_serving=True)
    return jax.jit(model.predict)(weights, batch)["logits"][0]


@pytest.mark.parametrize("name", [*FAMILIES, "smol"])
def test_logits_loss_gradients_and_samples_match(name, recorded):
    ids = json.loads((recorded / "smol.json").read_text()) if name == "smol" else IDS
    model, weights, batch = loaded(SMOL if name == "smol" else recorded / name, ids)
    theirs, parameters = load_file(recorded / f"{name}.safetensors"), model.parameters

    def loss_of(weights):
        return model.objective(model.predict(weights, batch), batch, {"loss": 1 / (len(ids) - 1)})[
            0
        ]

    loss, gradients = jax.jit(jax.value_and_grad(loss_of))(weights)
    expected = parameters.overwritten(weights, model.task.import_weights(theirs))
    gaps = jax.tree.map(
        relative_gap,
        (loss, logits_of(model, weights, batch), gradients),
        (theirs["loss"], theirs["logits"][:-1], expected),
    )
    print("largest gaps", [max(jax.tree.leaves(each)) for each in gaps])
    assert max(jax.tree.leaves(gaps)) < 1e-4

    params = {
        part: parameters.rebuild(part, jax.device_put(x), None) for part, x in weights.items()
    }
    samples = continue_prompts(params, [ids[:3], ids[:9]], 8, 0.0, jax.random.key(0), 10**6)
    assert samples.tolist() == [theirs[f"sample{length}"].tolist() for length in (3, 9)]


def test_exported_folders_give_our_loss_in_transformers(recorded, monkeypatch):
    write_files({"chat.jsonl": json.dumps({"messages": MESSAGES})})
    data = "task.train_files=chat.jsonl", "task.eval_files=chat.jsonl", "task.sequence_length=64"
    lora = (
        "task=causal_lm",
        "task.lora.rank=2",
        "batch.micro=1",
        "schedule=constant",
        "train.steps=2",
    )
    launcher(
        *lora, *data, f"task.init_from={SMOL}", "task.sample_length=0", "export=false", "name=x"
    )
    assert command(["export", "outputs/x", "--format", "hf", "-o", "smol"]) == 0
    jobs = {"smol": {"source": "smol", "messages": MESSAGES}}

    monkeypatch.setattr(weight_exports, "MAX_FILE_BYTES", 10_000)
    for name in FAMILIES:
        task = loaded(recorded / name, IDS)[0].task
        tensors = task.import_weights(read_tensors(recorded / name)[1])
        weight_exports.write_transformers(task, tensors, only_run("x"), Path(name).absolute())
        jobs[name] = {"source": name, "ids": IDS}
    in_transformers(jobs)

    for name in FAMILIES:
        assert (
            load_file(f"{name}.safetensors")["loss"]
            == load_file(recorded / f"{name}.safetensors")["loss"]
        )
    task = prepared_task("task=causal_lm", *data, f"task.init_from={SMOL}").task
    example, ids = task.examples("eval")[0], json.loads(Path("smol.json").read_text())
    assert example["tokens"][: len(ids) - 1].tolist() == ids[:-1]
    (replies,) = np.nonzero(example["labels"] >= 0)
    assert (
        task.tokenizer.decode(example["labels"][replies].tolist())
        == MESSAGES[1]["content"] + "<|im_end|>"
    )
    before, after = (
        -float(
            jax.nn.log_softmax(load_file(file)["logits"])[
                replies, example["labels"][replies]
            ].mean()
        )
        for file in (recorded / "smol.safetensors", "smol.safetensors")
    )
    assert [after] == pytest.approx(
        column(only_run("x"), "eval_loss"), rel=1e-4
    ) and after < before - 0.01


BERT_IN_TRANSFORMERS = """
import json, sys, numpy as np, torch, transformers as hf
for name in sys.argv[1:]:
    kind = getattr(hf, hf.AutoConfig.from_pretrained(name).architectures[0])
    model, loading = kind.from_pretrained(name, output_loading_info=True)
    assert not any(loading.values()), loading
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("Who wrote?", "Darwin didn't.", return_tensors="pt")
    outputs = [x[0].detach().numpy() for x in model(**inputs).values()]
    np.savez(name, *outputs, tokens=inputs["input_ids"][0])
"""
BERTS = {
    "pretraining": "task=bert_pretraining task.model.attention_bias=false task.mlm_bias=false",
    "squad": "task=squad task.model.segments=false task.host_embedding=none",
    "mrpc": "task=mrpc task.model.activation=gelu_tanh",
    "distilled": "task=mrpc task.pooler_activation=relu task.model.segments=false",
}


def test_the_bert_tasks_are_exported_too(tmp_path):
    tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] who wrote ? darwin did ##n ' t . a b"
    write_files({"vocab.txt": tokens.replace(" ", "\n")})
    sizes = "task.model.hidden_size=16", "task.model.init_std=0.5", "task.vocab_file=vocab.txt"
    ours = {}
    for name, words in BERTS.items():
        words = *words.split(), *sizes, "task.data=generated", "task.sequence_length=16"
        task, program = prepared_task(*words).task, plan(*words).program
        parameters = Parameters(task, program.task)
        weights = jax.jit(parameters.init)(jax.random.key(0))
        state = {
            f"trained.{part}.{n}": np.asarray(x)
            for part, own in weights.items()
            for n, x in own.items()
        }
        weight_exports.write_transformers(
            task, dict(named_weights(state)), RunFolder(tmp_path), tmp_path / name
        )
        example = task.given_vocabulary.pair([5, 6, 7], [8, 9, 10, 11, 12, 13], 12)
        fields = {
            key: np.array([x]) for key, x in (example | {"masked_positions": range(12)}).items()
        }
        model = Model(task, parameters, program, training=False)
        prediction = jax.jit(model.predict)(
            weights, Batch(fields, {}, np.zeros((1, 2), np.uint32), True)
        )
        ours[name] = (
            example["tokens"],
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(prediction)]),
        )
    in_peer("-c", BERT_IN_TRANSFORMERS, *BERTS)
    for name, (tokens, logits) in ours.items():
        theirs = dict(np.load(f"{name}.npz"))
        assert theirs.pop("tokens").tolist() == tokens.tolist()
        assert relative_gap(logits, np.concatenate([x.ravel() for x in theirs.values()])) < 1e-4, (
            name
        )
