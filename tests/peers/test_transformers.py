"""Against PyTorch and Transformers, in the environment that .ci/install-peers makes."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from launcher.tasks.preparing import InvalidItems
from launcher.tasks.squad.questions import read_questions, write_questions
from launcher.tasks.squad.scores import scores_of
from launcher.trainer.checkpoints.pretrained_weights import PretrainedWeights
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.runners.protocol import Batch
from tests.helpers import ROOT, TINY_BERT, column, from_hub, plan, prepared_task, shared, train

pytestmark = pytest.mark.slow

DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"
INPUTS = {
    "first": "Who wrote about the Café in 1859?",
    "second": "Darwin didn't; he wrote on barnacles, 北京 and pigeons.",
    "positions": [2, 11],
    "labels": [2626, 11534],
    "span": [10, 12],
}


def in_peer(*words, **options):
    if not (python := ROOT / ".peers" / "bin" / "python").exists():
        pytest.skip("Transformers is not installed; run .ci/install-peers")
    done = subprocess.run([python, *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    (folder / "inputs.json").write_text(json.dumps(INPUTS))
    in_peer(Path(__file__).with_name("with_transformers.py"), from_hub(TINY_BERT), cwd=folder)
    return folder


def example_for(task):
    tokenizer = task.given_vocabulary.tokenizer()
    first, second = (tokenizer.encode(INPUTS[side]).ids for side in ("first", "second"))
    return task.given_vocabulary.pair(first, second, 32) | {
        "masked_positions": INPUTS["positions"],
        "masked_labels": INPUTS["labels"],
        "masked_count": 2,
        "is_random_next": 1,
        "label": 1,
        "span": INPUTS["span"],
    }


@pytest.mark.parametrize(
    ("name", "task", "factors"),
    [
        ("bert_pretraining", "bert_pretraining", {"mlm": 0.5, "nsp": 1}),
        ("squad", "squad", {"start": 0.5, "end": 0.5}),
        ("mrpc", "mrpc", {"loss": 1}),
        ("distilbert", "mrpc", {"loss": 1}),
    ],
)
def test_logits_and_gradients_match(name, task, factors, recorded):
    source = TINY_BERT if name == "bert_pretraining" else recorded / name
    words = (
        f"task={task}",
        f"task.init_from={source}",
        "task.sequence_length=32",
        "task.data=generated",
    )
    data, program = prepared_task(*words), plan(*words).program
    parameters = Parameters(data.task, program.task)
    first = PretrainedWeights.match(*data.imported, parameters, program.task)
    assert first.new == []
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), parameters.shapes)
    model, example = Model(data.task, parameters, program, training=False), example_for(data.task)
    tokens = json.loads((recorded / "tokens.json").read_text())
    assert [example["tokens"].tolist()] == tokens["input_ids"]
    batch = Batch(
        {k: np.array([x]) for k, x in example.items()}, {}, np.zeros((1, 2), np.uint32), True
    )

    def loss(weights):
        prediction = model.predict(weights, batch)
        return model.objective(prediction, batch, factors)[0], prediction

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(
        parameters.overwritten(blank, first.loaded)
    )

    theirs = load_file(recorded / f"{name}-logits.safetensors")
    if task == "bert_pretraining":
        words = theirs["prediction_logits"][:, INPUTS["positions"]]
        expected = {"mlm": words, "nsp": theirs["seq_relationship_logits"]}
    elif task == "squad":
        expected = np.stack([theirs["start_logits"], theirs["end_logits"]], axis=1)
    else:
        expected = theirs["logits"]
    their_gradients = data.task.import_weights(
        load_file(recorded / f"{name}-gradients.safetensors")
    )
    assert their_gradients.keys() == first.loaded.keys()
    expected = expected, parameters.overwritten(blank, their_gradients)
    gaps = jax.tree.map(lambda x, y: float(np.abs(x - y).max()), (logits, gradients), expected)
    print("largest gaps", [max(jax.tree.leaves(each)) for each in gaps])
    assert max(jax.tree.leaves(gaps)) < 1e-4


def test_distilbert_answers_as_it_does_in_transformers(optimized_code):
    count = int(os.environ.get("SQUAD_QUESTIONS", 30))
    everything = read_questions(
        [shared("squad/dev-v1.1.json")], True, InvalidItems("question", False)
    )
    write_questions(Path("dev.json"), questions := everything[:: len(everything) // count][:count])
    # At this length a quarter of the passages need several windows.
    peer = ROOT / "benchmarks" / "peer" / "squad.py"
    in_peer(peer, from_hub(DISTILBERT), "dev.json", "peer.json", "--length=208", "--step=128")
    folder = train(
        *("task=squad", f"task.init_from={DISTILBERT}", "task.eval_files=dev.json"),
        *("inference.enabled=true", "task.sequence_length=208", "task.stride=128", "batch.micro=7"),
    )
    theirs = json.loads(Path("peer.json").read_text())
    ours = json.loads((folder.path / "eval" / "predictions.json").read_text())
    metrics, expected = folder.status().metrics, scores_of(questions, theirs)
    same = sum(ours[id] == theirs[id] for id in theirs)
    print(f"F1 {metrics['eval_f1']:.2f} against {expected['f1']:.2f}; {same} answers are the same")
    assert metrics["eval_questions"] == count
    assert metrics["eval_f1"] == pytest.approx(expected["f1"], abs=max(0.5, 100 / count))
    assert same >= int(0.98 * count)


def test_fine_tuning_follows_the_trainer_step_by_step():
    article = json.loads(shared("squad/train-v1.1-part.json").read_bytes())["data"][0]
    Path("questions.json").write_text(json.dumps({"data": [article]}))
    in_peer(
        Path(__file__).with_name("with_trainer.py"), from_hub(TINY_BERT), "128", "64", "4", "50"
    )
    words = "task=squad", "task.init_from=first", "task.train_files=questions.json"
    words += "task.sequence_length=128", "task.stride=64", "batch.micro=4", "train.steps=50"
    run = train(*words, "train.shuffle=false", "schedule=polynomial", "schedule.learning_rate=5e-4")
    theirs = json.loads(Path("losses.json").read_bytes())
    # Ours is the sum of the start's loss and the end's, and theirs the mean.
    assert column(run, "loss") == pytest.approx([2 * each["loss"] for each in theirs], abs=1e-3)
