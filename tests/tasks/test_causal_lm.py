"""The decoder's own rules. tests/peers compares it with Transformers."""

import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

from launcher.tasks.causal_lm import attention, model
from launcher.tasks.causal_lm.packing import example_of
from launcher.trainer.checkpoints.pretrained_weights import named_weights
from launcher.trainer.data.task_data import data_for_shapes
from tests.helpers import (
    SMALL_DECODER,
    assert_same_losses,
    column,
    data_problems,
    plan,
    prepared_task,
    problems,
    saved_arrays,
    train,
    write_files,
)

ON_TEXT = (
    *SMALL_DECODER,
    "task.data=files",
    "task.model.vocab_size=300",
    "task.sequence_length=48",
)
SHORT = ("train.steps=3", "batch.global_size=4", "schedule=constant", "schedule.learning_rate=0.01")
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]


def write_corpus(name, count=60, words=WORDS):
    rng = np.random.default_rng(len(name))
    texts = (" ".join(rng.choice(words, rng.integers(1, 40))) for _ in range(count))
    write_files({name: "".join(json.dumps({"text": text}) + "\n" for text in texts)})


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return json.dumps(
        {"messages": [{"role": a, "content": b} for a, b in zip(roles, contents, strict=False)]}
    )


@pytest.mark.parametrize(
    "layout",
    [
        "execution_mode=fsdp execution_mode.tensor=2 batch.replicas=2 batch.micro=1",
        "execution_mode=pipeline execution_mode.layers_per_stage=[2,0] batch.micro=2",
        pytest.param("execution_mode=phased", marks=pytest.mark.slow),
    ],
)
def test_losses_and_samples_do_not_depend_on_the_layout(layout, reference):
    words = *ON_TEXT, *SHORT, "eval.max_examples=4", "task.sample_length=4", "task.temperature=0.5"
    run, expected = train(*words, *layout.split()), reference(*words)
    assert_same_losses(run, expected)
    samples = [(each.path / "eval/samples.jsonl").read_text() for each in (run, expected)]
    assert samples[0] == samples[1] and samples[0].count('"step": 3') == 2
    assert column(run, "eval_perplexity") == pytest.approx(np.exp(column(run, "eval_loss")))


def test_packed_losses_equal_unpacked_ones():
    write_corpus("a.jsonl")
    words = *ON_TEXT, "task.eval_files=a.jsonl", "inference.enabled=true", "task.sample_length=0"
    packed, apart = (prepared_task(*words, f"task.packing={x}").main for x in ("true", "false"))
    assert len(packed) < 0.8 * len(apart)
    losses = [column(train(*words, f"task.packing={x}"), "eval_loss") for x in ("true", "false")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_every_token_but_a_documents_first_is_predicted_once():
    write_files({"a.txt": "\ufeffOne long text.\r\n\r\n" + " ".join(WORDS * 30) + "\r\n\r\n"})
    data = prepared_task(*ON_TEXT, "task.train_files=a.txt")
    rows = [data.main.examples[n] for n in range(len(data.main))]
    labels = np.concatenate([rows[0]["tokens"][:1], *(x["labels"][x["labels"] >= 0] for x in rows)])
    text = "One long text.\n\n" + " ".join(WORDS * 30) + "<|endoftext|>"
    assert data.task.tokenizer.decode(labels.tolist()) == text


def test_only_replies_are_learned_and_a_cut_is_noted():
    long = chat("why " * 60, "lost")
    write_files({"a.jsonl": "\n".join([chat("hi", "hello", "hello", "bye"), long])})
    data = prepared_task(*ON_TEXT, "task.train_files=a.jsonl", "task.held_out_fraction=0")
    labels = data.main.examples[0]["labels"]
    assert (
        data.task.tokenizer.decode(labels[labels >= 0].tolist()) == "hello<|im_end|>bye<|im_end|>"
    )
    assert len(data.main) == 1 and "1 of 2 conversations are cut" in data.cache.notes[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"text": "a"}', "messages is missing"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot' in message 1"),
        ('{"messages": [{"role": "user", "content": 3}]}', "the content 3 in message 1"),
        (chat("alone"), "has no reply"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}', "has no reply"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 2}]}', "the weight 2"),
        ('{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "leaves out the tool_calls"),
        ('{"messages": [', "is not valid JSON"),
    ],
)
def test_a_malformed_conversation_is_refused_by_line(line, expected):
    write_files({"a.jsonl": f"{chat('a', 'b')}\n\n{line}\n"})
    found = data_problems(*ON_TEXT, "task.train_files=a.jsonl")
    assert "a.jsonl, line 3" in found and expected in found


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (chat("a", "bad", "b", "good").replace('"bad"', '"bad", "weight": 0'), "good"),
        (chat("an icon \ue000", "good"), "good"),
        (chat("a", "good").title(), "Good"),
    ],
)
def test_weights_private_characters_and_letter_case_in_a_conversation(line, expected):
    write_files({"a.jsonl": line})
    data = prepared_task(*ON_TEXT, "task.train_files=a.jsonl", "task.held_out_fraction=0")
    labels = data.main.examples[0]["labels"]
    assert data.task.tokenizer.decode(labels[labels >= 0].tolist()) == f"{expected}<|im_end|>"


def test_a_role_that_the_template_leaves_out_is_refused():
    template = "{% for x in messages if x.role != 'system' %}{{ x.content }}{% endfor %}"
    write_files({"a.jsonl": chat("a", "b").replace("user", "system"), "t.jinja": template})
    found = data_problems(*ON_TEXT, "task.train_files=a.jsonl", "task.chat_template_file=t.jinja")
    assert "line 1: the chat template leaves out the role system of message 1" in found


def test_a_stream_warns_once_of_conversations_that_it_cuts(caplog):
    write_files({"a.jsonl": "\n".join([chat("hi", "hello"), chat("why " * 60, "lost")])})
    words = "task.train_files=a.jsonl", "task.held_out_fraction=0", "task.streaming=true"
    stream = prepared_task(*ON_TEXT, *words).task.stream("train", 0, 1, 0)
    caplog.clear()
    list(itertools.islice(stream, 3))
    assert caplog.text.count("conversations are cut") == 1 and "1 of 2" in caplog.text


def write_run(**task):
    """As much of a run as planning reads."""
    values = plan("task=causal_lm", *(f"task.{k}={x}" for k, x in task.items())).config.to_values()
    write_files({"run/config.yaml": json.dumps(values)})


def test_a_run_passes_on_the_table_that_its_tokenizer_did_not_fill():
    write_run()
    assert plan("task=causal_lm", "task.init_from=run").config.task.model.vocab_size == 2048
    adapted = plan("task=causal_lm", "task.init_from=run", "task.lora={rank:2,targets:up}")
    assert "unlike" not in "".join(adapted.context.notes)


def test_a_runs_adapters_are_inherited_and_others_are_refused():
    write_run(lora="{rank:2,targets:[query,down]}")
    words = "task=causal_lm", "task.init_from=run"
    assert plan(*words).config.task.lora.targets == ("query", "down")
    assert plan(*words, "task.lora.alpha=4", "task.lora.targets=[down,query]")
    for other in ("task.lora={alpha:16}", "task.lora={targets:[query]}", "task.lora.rank=null"):
        assert "differs from the adapters" in problems(*words, other)[0]


def test_a_tied_table_may_be_stored_as_the_head():
    task, table = data_for_shapes(plan(*SMALL_DECODER)).task, np.ones((64, 16))
    assert task.import_weights({"lm_head.weight": table})["embedding.table"] is table


def test_transformers_is_told_the_token_that_ends_a_reply():
    write_corpus("a.jsonl")
    task = prepared_task(*ON_TEXT, "task.train_files=a.jsonl").task
    ends = task.transformers_config(task.tokenizer.files["tokenizer.json"].parent)["eos_token_id"]
    assert task.tokenizer.decode(ends) == "<|endoftext|><|im_end|>"


def test_a_tokenizer_for_qwen2_cuts_words_as_transformers_will():
    write_corpus("a.jsonl", words=["2024", "caf\u00e9"])
    words = *ON_TEXT, "task.train_files=a.jsonl", "task.model.architecture=qwen2"
    encode = prepared_task(*words).task.tokenizer.encode_prompt
    assert len(encode("2024", False)) == 4
    assert encode("cafe\u0301", False) == encode("caf\u00e9", False)


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_mixture_has_its_shares(streaming):
    write_corpus("big/a.jsonl", 200)
    write_corpus("small/b.jsonl", 20, words=["ZZZ"])
    words = *ON_TEXT, "task.train_files=[big,small]", "task.mixture={big:1,small/*:3}"
    data = prepared_task(*words, f"task.streaming={streaming}")
    rows = (
        data.task.stream("train", 0, 1, 0)
        if streaming == "true"
        else map(data.main.examples.__getitem__, range(len(data.main)))
    )
    is_small = [
        "Z" in data.task.tokenizer.decode(x["tokens"].tolist()) for x in itertools.islice(rows, 100)
    ]
    assert np.mean(is_small) == pytest.approx(0.75, abs=0.04)
    assert "matches no pattern" in problems(*words, "task.mixture={big:1}")[0]


@pytest.mark.parametrize("shards", [1, 3])
def test_a_stream_covers_the_prepared_data_and_resumes_anywhere(shards, monkeypatch):
    monkeypatch.setattr("launcher.tasks.causal_lm.packing.ROWS_PER_BLOCK", 3)
    write_corpus("a.jsonl", 20), write_corpus("bb.jsonl", 20)
    words = *ON_TEXT, "task.train_files=[a.jsonl,bb.jsonl]", "task.packing=false"
    prepared, task = prepared_task(*words).main, prepared_task(*words, "task.streaming=true").task
    seen = set()
    for shard in range(shards):
        stream, states, rows = task.stream("train", shard, shards, 0), [], []
        for _ in range(2 * len(prepared)):
            states.append(json.dumps(stream.get_state()))
            rows.append(next(stream)["tokens"].tobytes())
        for index in range(0, len(rows) - 3, 7):
            stream.set_state(json.loads(states[index]))
            assert [next(stream)["tokens"].tobytes() for _ in range(3)] == rows[index : index + 3]
        seen.update(rows)
    assert seen == {prepared.examples[n]["tokens"].tobytes() for n in range(len(prepared))}


def test_lora_trains_only_its_adapters_and_the_model_is_exported():
    words = *SMALL_DECODER, *SHORT, "task.lora.rank=2", "task.lora.targets=[query,down]"
    run = train(*words, "export=true")
    trained = {name for name in saved_arrays(run) if name.startswith("trained.")}
    assert trained == {f"trained.layers.{x}.lora_{y}" for x in ("query", "down") for y in "ab"}
    assert dict(named_weights(saved_arrays(run)))["layers.0.down.lora_b"].any()

    data = data_for_shapes(plan(*words))
    examples = [data.held_out.example(n, []) for n in range(len(data.held_out))]
    session, losses = onnxruntime.InferenceSession(run.model_file), []
    for each in examples:
        inputs = {name: each[name][None] for name in ("tokens", "segments", "positions")}
        scores = jax.nn.log_softmax(session.run(["logits"], inputs)[0][0])
        losses += (-np.asarray(scores)[np.arange(16), each["labels"]]).tolist()
    assert np.mean(losses) == pytest.approx(column(run, "eval_loss")[0], abs=1e-4)
    assert (
        "differs from the adapters"
        in problems(*SMALL_DECODER, f"task.init_from={run.path}", "task.lora.rank=4")[0]
    )


def with_gradients(function, *arrays):
    return jax.jit(
        jax.value_and_grad(lambda *each: jnp.sin(function(*each)).sum(), range(len(arrays)))
    )(*arrays)


def assert_close(found, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3), found, expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "window"), [("flash", None), ("splash", 100), ("blocks", 100)])
def test_the_kernels_agree_with_jaxs_attention(kernel, window, monkeypatch):
    """The two fused ones run in Pallas's interpreter."""
    monkeypatch.setattr(attention, "MAX_PLAIN_LENGTH", 64)
    monkeypatch.setattr(attention, "QUERY_BLOCK", 100)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(heads, 256, 32)).astype(np.float32) for heads in (4, 2, 2)]
    segments = jnp.array(example_of([np.arange(151), np.arange(81)], 256)["segments"])

    def theirs(*arrays):
        mask, local = segments[:, None] == segments, window and (window - 1, 0)
        by_position = (each.swapaxes(0, 1) for each in arrays)
        return jax.nn.dot_product_attention(
            *by_position, mask=mask, is_causal=True, local_window_size=local
        )

    ours = (
        attention.plain
        if kernel == "blocks"
        else functools.partial(getattr(attention, kernel), interpret=True)
    )
    assert_close(
        with_gradients(lambda *x: ours(*x, segments, window), *arrays),
        with_gradients(theirs, *arrays),
    )


def test_the_loss_holds_one_chunk_of_logits(monkeypatch):
    rng = np.random.default_rng(0)
    arrays, labels = (
        (rng.normal(size=(50, 4)), rng.normal(size=(300, 4))),
        rng.integers(-1, 300, 50),
    )
    expected = with_gradients(lambda *x: model.token_losses(*x, labels), *arrays)
    monkeypatch.setattr(model, "MAX_LOGITS", 2100)
    assert_close(with_gradients(lambda *x: model.token_losses(*x, labels), *arrays), expected)
    text = str(jax.make_jaxpr(jax.grad(lambda *x: model.token_losses(*x, labels).sum()))(*arrays))
    assert "[7,300]" in text and "[8,7,300]" not in text and "[50,300]" not in text


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "gemma"}, "model_type=gemma, which is not implemented"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type=longrope"),
        (
            {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 1}},
            "rope_scaling.mscale",
        ),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"num_key_value_heads": 3}, "num_kv_heads=3: does not divide"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, expected):
    write_files({"m/config.json": json.dumps({"model_type": "llama"} | change)})
    Path("m/model.safetensors").touch()
    assert expected in "".join(problems("task=causal_lm", "task.init_from=m"))


@pytest.mark.parametrize(
    ("size", "count"), [("135m", 134_515_008), ("8b", 8_030_261_248), ("70b", 70_553_706_496)]
)
def test_the_sizes_have_the_published_numbers_of_parameters(size, count):
    assert (
        plan("task=causal_lm", f"task/model=llama_{size}").config.task.parameter_counts[0] == count
    )
