"""Token ids against those of Transformers' AutoTokenizer, on the same checkpoints."""

import json
from pathlib import Path

import pytest

from launcher.config import pretrained
from launcher.errors import InputError
from launcher.tasks.bert.vocabulary import Tokenization, Vocabulary
from tests.helpers import TINY_BERT, plan, prepared_task
from tests.peers.test_transformers import DISTILBERT, in_peer
from tests.tasks.tokenizers_to_follow import (
    CONFIGS,
    SAVED,
    TEXTS,
    ids_of,
    write_checkpoint,
    write_pairs,
)

pytestmark = pytest.mark.slow

PROGRAM = """
import json, pathlib, transformers
folders, texts = json.loads(pathlib.Path("asked.json").read_text())
ids = {}
for folder in folders:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids[folder] = tokenizer(texts, texts)["input_ids"]
    tokenizer.save_pretrained(pathlib.Path("saved", pathlib.Path(folder).name))
pathlib.Path("ids.json").write_text(json.dumps(ids))
"""


def test_token_ids_equal_those_of_transformers():
    try:
        published = [pretrained.from_hub(name, False) for name in (TINY_BERT, DISTILBERT)]
    except InputError as error:
        pytest.skip(str(error))
    small = [write_checkpoint(name) for name in [*CONFIGS, *SAVED]]
    Path("asked.json").write_text(json.dumps([list(map(str, small + published)), TEXTS]))
    in_peer("-c", PROGRAM)
    expected, words = json.loads(Path("ids.json").read_text()), write_pairs()

    for folder in small:
        # As written by hand, and as Transformers saves it again.
        for name in ("config.json", "model.safetensors"):
            Path("saved", folder.name, name).symlink_to(folder / name)
        for source in (folder, Path("saved", folder.name)):
            found = ids_of(prepared_task(*words, f"task.init_from={source}"))
            assert found == expected[str(folder)], source

    for name, folder in zip((TINY_BERT, DISTILBERT), published, strict=True):
        task = plan(*words, f"task.init_from={name}").config.task
        assert task.tokenizer is None
        tokenization = Tokenization(task.lowercase, task.strip_accents)
        tokenizer = Vocabulary.read(folder / "vocab.txt", tokenization).tokenizer()
        theirs = [ids[1 : len(ids) // 2] for ids in expected[str(folder)]]
        assert [tokenizer.encode(text).ids for text in TEXTS] == theirs
