import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from launcher.config.targets import instantiate
from launcher.errors import InputError
from launcher.tasks.bert.build_vocabulary import build_vocabulary
from launcher.tasks.bert.vocabulary import AS_IN_BERT, SPECIAL_TOKENS, Vocabulary
from launcher.tasks.bert_pretraining.documents import demo_documents, hold_out, read_documents
from launcher.trainer.data.cache import DataCache
from tests.helpers import plan, snapshot

TEXT = "".join(
    f"The Café sold {n} cakes. Nobody in town {n + 1} minded.\nIt rained on day {n}.\n\n"
    for n in range(40)
)


def prepared(*overrides):
    settings = plan("task.sequence_length=16", *overrides).config.task
    task = instantiate("task", settings.target, settings.arguments)
    task.prepare(DataCache(Path("cache")))
    return task


def from_text(content, *overrides):
    Path("text.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return prepared("task.train_files=text.txt", *overrides)


def contents(task):
    return {file.relative_to(task.folder): data for file, data in snapshot(task.folder).items()}


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n\n" + TEXT.replace("\n\n", "\n \t\n\n"),
        TEXT.rstrip(),
        TEXT.replace(". N", ".\nN"),
    ],
    ids=["bom", "crlf", "cr", "blank-rows", "no-last-newline", "sentence-per-line"],
)
def test_a_file_as_people_save_it_gives_the_same_data(variant):
    assert contents(from_text(variant)) == contents(from_text(TEXT))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"Fine.\nCaf\xe9\n", "text.txt, line 2: is not UTF-8"),
        (TEXT.encode("utf-16"), "line 1: is not UTF-8"),
        ("\ufeff \r\n\r\n", "text.txt: holds only blank lines"),
    ],
)
def test_an_unreadable_file_is_named(content, words):
    with pytest.raises(InputError, match=words):
        from_text(content)


def test_case_is_kept_on_request():
    assert "cafe" in from_text(TEXT).masking.vocabulary.ids
    assert "Café" in from_text(TEXT, "task.lowercase=false").masking.vocabulary.ids


def test_a_given_vocabulary_decides_the_ids_and_the_table():
    Path("vocab.txt").write_text(
        "\ufeff" + "\r\n".join(["the", *SPECIAL_TOKENS, "ca", "##fe", ".", ""])
    )
    task = from_text(TEXT, "task.vocab_file=vocab.txt")
    assert task.vocab_size == 9
    assert list(task.examples("train").tokens[:4]) == [0, 6, 7, 2]


@pytest.mark.parametrize(("text", "words"), [("[PAD]\n\n[UNK]\n", "line 2"), ("a\n", "lacks .PAD")])
def test_a_doubtful_vocabulary_is_refused(text, words):
    Path("vocab.txt").write_text(text)
    with pytest.raises(InputError, match=words):
        Vocabulary.read(Path("vocab.txt"))


def test_a_vocabulary_that_misses_the_text_is_refused():
    Path("vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, "The", "It"]))
    with pytest.raises(InputError, match=r"100% of the text becomes .UNK.*task.lowercase"):
        from_text(TEXT, "task.vocab_file=vocab.txt")


def test_the_commonest_pairs_merge_first():
    vocabulary = build_vocabulary(["low low low lower lowest newest newest"], 16, AS_IN_BERT)
    assert vocabulary.tokens[-3:] == ["##ow", "low", "##es"]


def test_the_vocabulary_is_the_same_in_every_process():
    program = (
        "from launcher.tasks.bert.build_vocabulary import build_vocabulary as b;"
        "from launcher.tasks.bert.vocabulary import AS_IN_BERT as t;"
        "from pydoc_data.topics import topics; print(ascii(b(topics.values(), 2048, t).tokens))"
    )
    built = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(built) == 1


def test_no_held_out_sentence_of_the_demo_text_is_trained_on():
    sentences = {"train": set(), "eval": set()}
    for split, document in hold_out(demo_documents(), 0.05):
        sentences[split].update(sentence.lower() for sentence in document)
    assert sentences["train"].isdisjoint(sentences["eval"])
    assert 0.03 < len(sentences["eval"]) / len(sentences["train"]) < 0.1


def test_one_endless_line_is_read_in_bounded_pieces():
    Path("line.txt").write_text("Words and more words. " * 50_000)
    sizes = [sum(map(len, document)) for document in read_documents([Path("line.txt")])]
    assert len(sizes) > 100
    assert max(sizes) < 9_000


def test_examples_follow_berts_recipe():
    task = prepared("task.sequence_length=64")
    text, vocabulary = task.examples("train"), task.masking.vocabulary
    corpus = text.tokens.tobytes()
    fates, random_nexts = [], []
    for index in range(len(text)):
        example = task.augment(text[index], np.random.default_rng(index))
        count, length = example["masked_count"], example["length"]
        positions, labels = example["masked_positions"][:count], example["masked_labels"][:count]
        tokens = example["tokens"][:length].copy()
        seen = tokens[positions]
        fates += zip(seen == vocabulary.mask, seen == labels, strict=True)
        tokens[positions] = labels

        separator = int(np.argmax(example["segments"])) - 1
        assert list(tokens[[0, separator, -1]]) == [vocabulary.cls, vocabulary.sep, vocabulary.sep]
        assert count == max(round(0.15 * (length - 3)), 1)
        assert not {0, separator, length - 1} & set(positions)
        if not example["is_random_next"]:
            assert np.delete(tokens, [0, separator, length - 1]).tobytes() in corpus
        random_nexts.append(example["is_random_next"])
    np.testing.assert_allclose(np.mean(fates, axis=0), [0.8, 0.1], atol=0.02)
    assert abs(np.mean(random_nexts) - 0.5) < 0.05
