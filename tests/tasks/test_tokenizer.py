import json
from pathlib import Path

import pytest

from tests.helpers import TINY_BERT, from_hub, plan, prepared_task, problems, train
from tests.tasks.tokenizers_to_follow import (
    SAVED,
    SPECIAL,
    TEXTS,
    WORDS,
    ids_of,
    write_checkpoint,
    write_pairs,
)


def first_texts(data):
    """Each pair's first text, in the tokens that the model gets."""
    tokens = {index: token for token, index in data.task.vocabulary.ids.items()}
    return [" ".join(map(tokens.get, ids[1 : len(ids) // 2])) for ids in ids_of(data)]


@pytest.mark.parametrize("name", SAVED)
def test_ids_equal_those_of_the_checkpoints_tokenizer_json(name):
    data = prepared_task(*write_pairs(), f"task.init_from={write_checkpoint(name)}")
    assert ids_of(data) == [SAVED[name].encode(text, text).ids for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("usual", "Es schön 北京 कुल [MASK]", "es schon 北 京 कल [MASK]"),
        ("accents", "Es schön कुल", "es schön कुल"),
        ("cased", "Es schön", "Es schön"),
        ("cased-stripped", "Es Schön", "Es Schon"),
        ("chinese", "北京", "北京"),
        ("split-special", "[MASK]", "[ mask ]"),
        ("added", "COVID19 <e1>", "covid19 <e1>"),
        ("decoder", "COVID19 covid19 <mask>", "COVID19 covid ##19 <mask>"),
    ],
)
def test_the_options_of_tokenizer_config_are_followed(name, text, expected):
    data = prepared_task(*write_pairs([text]), f"task.init_from={write_checkpoint(name)}")
    assert first_texts(data) == [expected]


def test_a_tokenizer_json_is_followed_without_a_checkpoint_and_in_pretraining():
    SAVED["json-steps"].save("tokenizer.json")
    Path("c.txt").write_text("\n".join(TEXTS), "utf-8")
    task = prepared_task("task.train_files=c.txt", "task.vocab_file=tokenizer.json").task
    expected = SAVED["json-steps"].encode(" ".join(TEXTS), add_special_tokens=False).ids
    assert task.examples("train").tokens.tolist() == expected


def test_a_run_hands_its_tokenizer_on():
    words = (*write_pairs(), "batch.micro=4")
    run = train(*words, f"task.init_from={write_checkpoint('json-names')}", "train.steps=1")
    Path("json-names").rename("gone")
    data = prepared_task(*words, f"task.init_from={run.path}")
    assert ids_of(data) == [SAVED["json-names"].encode(text, text).ids for text in TEXTS]


def test_googles_tokenizer_needs_no_settings():
    task = plan(f"task.init_from={from_hub(TINY_BERT)}").config.task
    assert (task.lowercase, task.strip_accents, task.tokenizer) == (True, None, None)


def test_a_vocabulary_that_is_not_the_checkpoints_is_refused():
    words = (*write_pairs(), f"task.init_from={write_checkpoint('usual')}", "task.vocab_file=v.txt")
    Path("v.txt").write_text("\n".join([*SPECIAL, *reversed(WORDS.split())]), "utf-8")
    assert "id 5 is 'e1' here and 'es' in" in problems(*words)[0]
    assert plan(*words, "task.init_except=[word_embedding.*]").config.task.model.hidden_size == 8
    Path("v.txt").write_text("\n".join([*SPECIAL, *WORDS.split(), "new"]), "utf-8")
    assert prepared_task(*words).task.vocabulary.ids["new"] == 30

    Path("usual/vocab.txt").unlink()
    Path("usual/config.json").write_text('{"vocab_size": 30522}')
    assert "has 31 tokens, and the checkpoint's tokenizer had 30,522" in problems(*words)[0]
    assert "no vocab.txt lies with task.init_from" in problems(*words[:-1])[0]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer.json", {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "has Unigram"),
        ("tokenizer.json", {"model": {"vocab": {"a": 0}, "merges": []}}, "has BPE"),
        ("tokenizer.json", {"model": {"vocab": 3}}, "is no valid tokenizer"),
        ("tokenizer.json", {"model": {"vocab": {}}}, "most of its ids have no token"),
        ("tokenizer.json", {"model": {"vocab": {"a": 0}}}, "id 0 is '[PAD]' here and 'a' in"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "is a BertJap"),
        ("tokenizer_config.json", {"mask_token": "<mask>"}, "lacks <mask>"),
        ("tokenizer_config.json", {"added_tokens_decoder": [1]}, "not as Transformers saves"),
        ("added_tokens.json", {"new": 99}, "gives the added token 'new' id 30"),
    ],
)
def test_plan_refuses_a_tokenizer_that_cannot_be_followed(file, content, words):
    (write_checkpoint("usual") / file).write_text(json.dumps(content))
    for own in ("null", "usual/vocab.txt"):
        assert words in problems("task=mrpc", "task.init_from=usual", f"task.vocab_file={own}")[0]
    assert plan("task.init_from=usual", "task.data=generated").config.task.model.hidden_size == 8


def test_plan_refuses_a_vocabulary_that_a_launch_would():
    Path("v.txt").write_text("a\nb\n")
    assert "lacks [PAD]" in problems("task.vocab_file=v.txt")[0]
    Path("v.txt").write_text("\n".join([*SPECIAL, *WORDS.split()]), "utf-8")
    assert "has 30 tokens" in problems("task.vocab_file=v.txt", "task.model.vocab_size=16")[0]


SIGNS = "कुल कल फूल ก็ได้ กิน கல் கல か\u3099き かき"


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("null", f"cafe {SIGNS}"),
        ("false", f"café {SIGNS}"),
        ("true", "cafe कल कल फल กได กน கல கல かき かき"),
    ],
)
def test_a_built_vocabulary_keeps_vowel_signs(choice, expected):
    words = (*write_pairs([f"Café {SIGNS}"]), f"task.strip_accents={choice}")
    data = prepared_task(*words)
    assert first_texts(data) == [expected]
    Path("vocab.txt").write_bytes(data.cache.kept["vocab.txt"])
    assert ids_of(prepared_task(*words, "task.vocab_file=vocab.txt")) == ids_of(data)
