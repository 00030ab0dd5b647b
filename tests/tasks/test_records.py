from pathlib import Path

import numpy as np
import pytest

from launcher.tasks.bert.vocabulary import Vocabulary
from launcher.tasks.bert_pretraining.records import RecordFormat
from tests.helpers import (
    TINY_BERT,
    data_problems,
    from_hub,
    oracle,
    prepared_task,
    shared,
    workload,
)

SAMPLE = "pretraining/sample_seq128_mask20_dup6"
RECORDS = ("task.format=records", "task.sequence_length=128", "task.model.vocab_size=30522")
TINY = (
    "task.format=records",
    "task.sequence_length=8",
    "task.mask_tokens=2",
    "task.train_files=*.bin",
)
TINY += ("task.model.hidden_size=4", "task.model.num_layers=1", "task.model.vocab_size=500")


def write(name, labels, **changes):
    """Records that differ in the label of their one masked token."""
    records = np.zeros(len(labels), RecordFormat(8, 2, 500).dtype)
    fields = {
        "tokens": [103, 0, 101, 7, 102, 0, 0, 0],
        "positions": [2, 384, 0, 1, 3, 384, 384, 384],
    }
    for field, value in (fields | {"mask_count": 1, "end": 5} | changes).items():
        records[field] = value
    records["labels"][:, 0] = labels
    records.tofile(name)


def test_a_record_is_put_back_into_the_order_of_its_text():
    vocabulary = Vocabulary.read(from_hub(TINY_BERT) / "vocab.txt")
    data = prepared_task(*RECORDS, f"task.train_files={shared(f'{SAMPLE}.bin')}")
    assert len(data.main) == 64
    for index, expected in enumerate(oracle(f"{SAMPLE}.json")["first_records"]):
        example = data.main.examples[index]
        tokens, count = example["tokens"][: example["length"]], example["masked_count"]
        tokens[example["masked_positions"][:count]] = example["masked_labels"][:count]
        assert " ".join(vocabulary.tokens[id] for id in tokens) == expected["restored_text"]
        assert example["is_random_next"] == expected["nsp_label"]
        assert (np.diff(example["segments"]) >= 0).all()


def epochs_of(*words):
    loaded = workload(*TINY, "batch.micro=4", *words)
    steps, first = loaded.order.steps_per_epoch, loaded.first_step
    blocks = (loaded.build(range(step, step + 1))[0, 0] for step in range(first, first + 2 * steps))
    return np.reshape(
        [block.fields["masked_labels"][..., 0] - 1 for block in blocks], (2, -1)
    ).tolist()


@pytest.mark.parametrize("in_memory", [0, 1])
def test_epochs_read_the_shares_that_upstream_does(in_memory):
    write("a.bin", range(1, 65))
    case = oracle(f"{SAMPLE}.json")["unshuffled_epochs"][1]
    words = ("task.duplication_factor=6", "schedule.start_epoch=5", "train.shuffle=false")
    found = epochs_of(*words, f"task.epochs_in_memory={in_memory}")
    assert found == case["record_indices_first_two_epochs"]


def test_a_shuffled_epoch_spans_the_files_and_can_keep_its_remainder():
    write("a.bin", range(1, 13))
    write("b.bin", range(101, 109))
    first, second = epochs_of("task.duplication_factor=2", "train.drop_remainder=false")
    assert sorted(first[:10]) == [*range(6), *range(100, 104)] != first[:10]
    assert (first[10:], sorted(second[:10])) == (first[:2], [*range(6, 12), *range(104, 108)])


def test_what_lies_beyond_the_vocabulary_is_counted():
    write("a.bin", [3, 600, 4], tokens=[103, 0, 101, 700, 102, 0, 0, 0], is_random=2)
    data = prepared_task(*TINY, "task.duplication_factor=1")
    assert list(data.cache.notes) == [
        "train data: [UNK] stands for 3 tokens beyond task.model.vocab_size",
        "train data: left out 1 label beyond task.model.vocab_size",
    ]
    assert list(data.main.examples[1]["tokens"]) == [101, 100, 103, 102, 0, 0, 0, 0]
    assert data.task.counts(data.main.examples[1]) == {"mlm": 0, "nsp": 0}


def test_a_bad_record_is_named():
    write("a.bin", [1, 2, 3], end=[5, 5, 9])
    assert "a.bin, record 3: its end is out of range" in data_problems(*TINY)
    Path("a.bin").write_bytes(Path("a.bin").read_bytes()[:-120])
    assert "a.bin, record 2: ends after 112 of its 116 bytes" in data_problems(*TINY)
    assert "set task.format=records" in data_problems("task.train_files=a.bin")
