import shutil
import subprocess
import sys
import wave
from pathlib import Path

import jax
import numpy as np
import pytest

from launcher.tasks.dropout import Dropout
from launcher.tasks.fastspeech2 import audio
from launcher.tasks.fastspeech2.prepared import token_averages
from launcher.tasks.fastspeech2.recordings import SYMBOLS
from launcher.trainer.data.task_data import load_data
from tests.helpers import (
    SMALL_SPEECH,
    column,
    data_problems,
    needs,
    oracle,
    plan,
    prepared_task,
    shared,
    train,
)
from tests.tasks.speech import write_prepared


def by_the_book(params, example):
    """The model as upstream describes it, in NumPy: the first take's outputs."""

    def norm(own, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(
            x.var(-1, keepdims=True) + 1e-3
        ) * own.scale + own.bias

    def dense(own, x):
        return x @ own.kernel + own.bias

    def conv(own, x):
        size = len(own.kernel)
        taps = [(t, k, t + k - (size - 1) // 2) for t in range(len(x)) for k in range(size)]
        y = np.tile(own.bias, (len(x), 1))
        for t, k, source in taps:
            y[t] += x[source] @ own.kernel[k] if 0 <= source < len(x) else 0
        return y

    def positions(x, count):
        p, j = np.ogrid[1 : count + 1, : x.shape[1]]
        angle = p / 10000 ** (2 * (j // 2) / x.shape[1])
        x[:count] += np.where(j % 2 == 0, np.sin(angle), np.cos(angle))
        return x

    def block(own, x, k):
        heads = []
        for q, key, v in zip(
            *(np.split(each, 2, 1) for each in np.split(dense(own.attention.qkv, x), 3, 1)),
            strict=True,
        ):
            scores = np.exp(q @ key.T / np.sqrt(q.shape[1])) * k.T
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        a = k * norm(own.attention_norm, x + dense(own.attention.output, np.hstack(heads)))
        wide = k * conv(own.ff_in, a)
        return k * norm(
            own.ff_norm, a + k * conv(own.ff_out, wide * np.tanh(np.log1p(np.exp(wide))))
        )

    k = (np.arange(6) < example["length"])[:, None]
    x = positions(params["encoder"]["table"][example["tokens"]], example["length"])
    x, own, outputs = block(params["encoder"]["blocks"][0], x, k), params["variance_adaptor"], {}
    for name in ("duration", "f0", "energy"):
        each = own[f"{name}_predictor"]
        outputs[name] = (
            k * dense(each.output, norm(each.norms[0], np.maximum(conv(each.convs[0], x), 0)))
        )[:, 0]
    x = x + sum(conv(own[f"{name}_embedding"], example[name][:, None]) for name in ("f0", "energy"))
    x = np.repeat(dense(own["bridge"], x), example["durations"], axis=0)
    k, x = (
        (np.arange(20) < len(x))[:, None],
        positions(np.pad(x, [(0, 20 - len(x)), (0, 0)]), len(x)),
    )
    for index in range(2):
        x = block(jax.tree.map(lambda leaf, index=index: leaf[index], params["layers"]), x, k)
    before, post = dense(params["mel_head"], x), params["postnet"]
    hidden = np.tanh(norm(post.norms[0], conv(post.convs[0], before)))
    return outputs | {
        "mel_before": before,
        "mel_after": before + k * norm(post.norms[1], conv(post.convs[1], hidden)),
    }


def test_the_model_and_its_losses_follow_upstreams_description():
    task, rng = prepared_task(*SMALL_SPEECH).task, np.random.default_rng(0)
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape), shapes)
    arrays = {
        "tokens": [5, 9, 2, 7],
        "durations": [3, 0, 6, 4],
        "f0": [1, 0, 0, -2],
        "energy": [0.5, 1, 0, 1],
    }
    example = task.shapes.padded(
        {k: np.array(x) for k, x in arrays.items()} | {"mel": rng.normal(size=(13, 4))}
    )

    @jax.jit
    def run(params, example):
        dropout = Dropout(np.zeros(2, np.uint32), False)
        carry = task.variance_adaptor(
            params, task.encoder(params, None, example, dropout), example, dropout
        )
        for index in range(2):
            carry = task.layer(
                jax.tree.map(lambda x, n=index: x[n], params["layers"]), carry, example, dropout
            )
        prediction = task.postnet(
            params, task.mel_head(params, carry, example, dropout), example, dropout
        )
        return prediction, task.losses(prediction, example)

    (found, losses), expected = run(params, example), by_the_book(params, example)
    targets = example | {"duration": np.log1p(example["durations"])}
    for name, wanted in expected.items():
        is_mel = name.startswith("mel")
        np.testing.assert_allclose(found[name][0] if is_mel else found[name], wanted, atol=1e-4)
        errors = (
            np.abs(wanted - example["mel"])[:13] if is_mel else (wanted - targets[name])[:4] ** 2
        )
        assert losses[name] == pytest.approx(errors.mean(), abs=1e-4)
    own_durations = np.round(np.maximum(np.exp(expected["duration"]) - 1, 0))
    assert found["is_frame"].sum(axis=1).tolist() == [13, own_durations.sum()]


def test_frames_are_averaged_by_token_as_upstream_does():
    case = oracle("fastspeech2_oracle.json")["token_average"]
    frames = np.array(case["frames"], float)
    assert token_averages(frames, frames != 0, case["durations"]).tolist() == case["result"]


@pytest.mark.parametrize("files", ["dump", "dump/train_utt_ids.npy"])
def test_upstreams_prepared_folder_is_read(files):
    write_prepared()
    data = prepared_task(*SMALL_SPEECH, f"task.train_files={files}")
    assert (data.main.examples.ids, data.held_out.examples.ids) == (["a", "b", "c"], ["d"])
    example = data.main.examples[1]
    assert (example["f0"].tolist(), example["energy"].tolist()) == (
        [1, 0, 1, 0, 0, 0],
        [1, 1, 1, 0, 0, 0],
    )
    assert example["mel"].ravel().tolist() == [*range(20), *[0] * 60]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"duration": [2, 2, 2]}, "b-durations.npy: sum to 6, and the mel has 5 frames"),
        ({"ids": [4, 5, 149]}, "b-ids.npy: has ids from 4 to 149"),
        ({"raw-f0": [np.nan] * 5}, "b-raw-f0.npy: should hold finite numbers"),
        ({"ids": [1] * 7, "duration": [0, 0, 1, 1, 1, 1, 1]}, "raise task.sequence_length=6"),
    ],
)
def test_a_faulty_utterance_is_named_or_counted(change, words):
    write_prepared(**change)
    assert words in data_problems(*SMALL_SPEECH, "task.train_files=dump")
    data = prepared_task(*SMALL_SPEECH, "task.train_files=dump", "task.skip_invalid=true")
    assert (len(data.main), "left out 1 faulty utterance" in data.cache.notes[0]) == (2, True)


def test_a_validation_standardises_as_its_training_did():
    write_prepared()
    shutil.copytree("dump", "other")
    np.save("other/stats", [[3.0] * 4, [2.0] * 4])
    kept = prepared_task(*SMALL_SPEECH, "task.train_files=dump").cache.kept
    scoring = plan(*SMALL_SPEECH, "task.eval_files=other", "inference.enabled=true")
    assert load_data(scoring, recalled=kept).main.examples[0]["mel"][0].tolist() == [1, 2, 3, 4]


WATCHING_NUMBA = """
import fcntl, pathlib, librosa, numba, numpy
from launcher.tasks.fastspeech2 import audio

def guvectorize(*arguments, compile=numba.guvectorize, **options):
    try:
        with open(librosa.__file__) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        print("unguarded")
    except BlockingIOError:
        print("guarded")
    return compile(*arguments, **options)

numba.guvectorize = guvectorize
audio.write_sound(pathlib.Path("a.wav"), numpy.zeros((8, 80), "float32"))
audio.features(audio.read_sound(pathlib.Path("a.wav")), 80)
"""


@pytest.mark.slow
def test_no_two_processes_fill_numbas_cache_at_once():
    needs("librosa")
    said = subprocess.check_output([sys.executable, "-c", WATCHING_NUMBA], text=True)
    assert set(said.split()) == {"guarded"}


def test_pitch_and_sound_survive_the_way_to_features_and_back():
    needs("librosa")
    tone = np.sin(2 * np.pi * 220 * np.arange(11025) / 22050, dtype=np.float32)
    found = audio.features(np.append(0.3 * tone, np.zeros(11025, np.float32)), 80)
    assert (np.median(found["f0"][:40]), found["f0"][-20:].max()) == (
        pytest.approx(220, rel=0.01),
        0,
    )
    audio.write_sound(Path("tone.wav"), found["mel"][:40])
    with wave.open("tone.wav") as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert np.abs(np.fft.rfft(samples)).argmax() * 22050 / len(samples) == pytest.approx(
        220, abs=25
    )


def test_alignments_as_people_save_them():
    needs("librosa")
    shutil.copy(shared("ljspeech/wavs/LJ001-0002.wav"), "clip.WAV")
    text = shared("ljspeech/TextGrid/LJ001-0002.TextGrid").read_text()
    words = ("task=fastspeech2", "task.train_files=clip.*", "task.held_out_fraction=0")

    def read(content):
        Path("clip.TextGrid").write_bytes(content)
        example = prepared_task(*words).main.examples[0]
        return [SYMBOLS[id] for id in example["tokens"][: example["length"]]], example[
            "durations"
        ].tolist()

    symbols, durations = clean = read(text.encode())
    assert (symbols[:3], symbols[-1], sum(durations)) == (["IH1", "N", "B"], "SIL", 164)
    for content in (text.replace("\n", "\r\n\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        assert read(content) == clean
    Path("clip.TextGrid").write_text(text.replace('"IH1"', '"sch"', 1))
    assert "clip.TextGrid, interval 1: the phone 'sch' is not ARPAbet" in data_problems(*words)
    shutil.copy(shared("ljspeech/TextGrid/LJ001-0001.TextGrid"), "clip.TextGrid")
    assert "its phones last 9.66 s, and clip.WAV 1.90 s" in data_problems(*words)


@pytest.mark.slow
def test_a_small_model_halves_its_mel_loss_on_real_clips_and_speaks(optimized_code):
    needs("librosa")
    clips = shared("ljspeech/metadata.csv")
    folder = train(
        *("task=fastspeech2", f"task.train_files={clips}", f"task.eval_files={clips}"),
        *(
            "task.model={num_layers:1,encoder_layers:1,dropout:0,attention_dropout:0}",
            "task.samples=1",
        ),
        *(
            "task.model.postnet.num_layers=0",
            "task.model.decoder.num_heads=1",
            "task.sequence_length=120",
        ),
        *("task.output_attentions=true", "task.output_hidden_states=true"),
        *(
            "batch.micro=1",
            "train.steps=900",
            "optimizer.beta2=0.98",
            "task.model.decoder.hidden_size=96",
            "eval.every_steps=null",
            "schedule.learning_rate=0.005",
        ),
    )
    (last,) = column(folder, "eval_mel_after_loss")
    print(
        f"the mel loss fell from {(first := column(folder, 'mel_after_loss')[0]):.3f} to {last:.3f}"
    )
    assert last < first / 2

    sample = np.load(folder.path / "eval" / "LJ001-0001.npz")
    frames = len(sample["synthesized_mel"])
    assert 0.5 < frames / len(sample["target_mel"]) < 1.5
    assert sample["decoder_hidden_states"].shape == (1, frames, 96)
    for name in ("encoder_attentions", "decoder_attentions"):
        np.testing.assert_allclose(sample[name].sum(axis=-1), 1, atol=1e-4)
    assert (folder.path / "eval" / "LJ001-0001.png").read_bytes().startswith(b"\x89PNG")
    with wave.open(str(folder.path / "eval" / "LJ001-0001-synthesized.wav")) as file:
        assert file.getnframes() == 256 * frames
