"""A run that was stored before `task.data_version` keeps its hash, its data and its tokens."""

import hashlib
import json
from pathlib import Path

import pytest

from launcher.config.validate import parse_config
from launcher.experiment.naming import config_hash
from launcher.trainer.data.task_data import load_data
from launcher.trainer.plan.planning import make_plan
from tests.helpers import plan

NEWER_KEYS = ("data_version", "strip_accents", "tokenizer", "text_field", "null_threshold")
QAS = [
    {"id": 1, "question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}]},
    {"id": 2, "question": "Why?", "answers": [], "is_impossible": True},
]


def squad(qas):
    return json.dumps({"data": [{"paragraphs": [{"context": "Ada ran it.", "qas": qas}]}]})


# The task, its file's content, and whether a new run prepares it differently.
CASES = {
    "english": ("bert_pretraining", "The Café was open.\nIt rained.\n\n" * 9, False),
    "hindi": ("bert_pretraining", "कुल फूल मेज़ पर हैं।\nकल फल थे।\n\n" * 9, True),
    "jsonl": ("bert_pretraining", '{"id": 1, "text": "It rained. It poured."}\n' * 9, True),
    "pairs": ("mrpc", "1\t1\t2\tThe Café\tIt rained\n", False),
    "special": ("mrpc", "1\t1\t2\tThe [MASK]\tIt rained\n", True),
    "squad-1.1": ("squad", squad(QAS[:1]), False),
    "squad-2.0": ("squad", squad(QAS), True),
}
# From commit b3a013d: the names of the prepared data, and a digest of the tokens.
RELEASED = {
    "english": (["bert_pretraining-d42bd109fe25d27ab7d1"], "0121f0c5fc"),
    "hindi": (["bert_pretraining-a7d6c1e80374739ff85a"], "afbfb07de1"),
    "jsonl": (["bert_pretraining-c183ad716302a5dbc896"], "787649e513"),
    "pairs": (["vocabulary-49e5625801ab9d4d62d3", "mrpc-4e40abfbe0ffd5033caf"], "3351b23f97"),
    "special": (["vocabulary-9c04bbebd1cfd8b1938c", "mrpc-bc50b5091dd910589c5b"], "d8a1a3eac7"),
    "squad-1.1": (["vocabulary-0846543e29f8008af1d9", "squad-89c7a011dfed786a5b7e"], "cb11e1a674"),
    "squad-2.0": (["vocabulary-0b8659c3f5297e68c862", "squad-71f1de48314fe34236bd"], "cb11e1a674"),
}


def planned(name):
    task, content, _ = CASES[name]
    Path("data").write_text(content, "utf-8")
    skipping = ["task.skip_invalid=true"] if task == "squad" else []
    return plan(f"task={task}", "task.train_files=data", *skipping)


def prepared(run_plan):
    data = load_data(run_plan)
    examples = data.main.examples
    tokens = getattr(examples, "tokens", None)
    rows = [examples[n]["tokens"] for n in range(len(examples))] if tokens is None else [tokens]
    return data.cache.entries, hashlib.sha256(b"".join(map(bytes, rows))).hexdigest()[:10]


@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_keeps_its_data_and_a_new_one_differs_only_where_it_must(name):
    new = planned(name)
    values = new.config.to_values()
    values["task"] = {key: x for key, x in values["task"].items() if key not in NEWER_KEYS}
    stored = make_plan(parse_config(values))
    assert prepared(stored) == RELEASED[name]
    assert config_hash(stored.config) == config_hash(new.config)
    differences = [
        ours != theirs for ours, theirs in zip(prepared(new), RELEASED[name], strict=True)
    ]
    assert differences == [CASES[name][2]] * 2
