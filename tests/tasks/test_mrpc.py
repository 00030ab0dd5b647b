import csv
import io
from pathlib import Path

import numpy as np
import pytest

from launcher.tasks.mrpc.pairs import read_pairs
from launcher.tasks.preparing import InvalidItems
from launcher.tasks.protocol import Results
from tests.helpers import data_problems, prepared_task, shared, train

HEADER = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n"
ROWS = "".join(
    f'{n % 2}\t{n}\t{n + 50}\t"It rained on day {n}\tЖ {"yes" if n % 2 else "no"} it did\n'
    for n in range(16)
)
SMALL = ("task=mrpc", "task.sequence_length=24", "task.model.hidden_size=16")


def as_a_spreadsheet_saves(quoting):
    rows = ([*line.split("\t"), ""] for line in (HEADER + ROWS).splitlines())
    csv.writer(text := io.StringIO(), delimiter="\t", quoting=quoting).writerows(rows)
    return text.getvalue()


def pairs_in(text):
    Path("pairs.tsv").write_bytes(text.encode())
    return list(read_pairs(Path("pairs.tsv"), True, InvalidItems("row", False)))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + HEADER + ROWS,
        (HEADER + ROWS).replace("\n", "\r\n"),
        "\n" + (HEADER + ROWS).replace("\n", "\n\t\t\t\t\n\n"),
        HEADER.upper() + ROWS.rstrip(),
        "My pairs\t\t\t\t\n\n" + HEADER + ROWS,
        HEADER + ROWS.replace("\n", "\n\ufeff" + HEADER, 1),
        ROWS,
        as_a_spreadsheet_saves(csv.QUOTE_MINIMAL),
        as_a_spreadsheet_saves(csv.QUOTE_ALL),
    ],
    ids=[
        "bom",
        "crlf",
        "blank-rows",
        "case",
        "title",
        "joined",
        "no-header",
        "quoted",
        "all-quoted",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_pairs(text):
    assert pairs_in(text) == pairs_in(HEADER + ROWS)
    assert (len(pairs_in(text)), pairs_in(text)[3].first) == (16, '"It rained on day 3')


def test_stray_quotes_lose_no_row():
    pairs = list(read_pairs(shared("mrpc/train.tsv"), True, InvalidItems("row", False)))
    assert (len(pairs), sum(pair.label for pair in pairs)) == (8000, 3536)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER + ROWS + "\n1\t2\t3\tonly one\n", "pairs.tsv, line 19: has 4 cells, not 5"),
        (HEADER + "yes\t2\t3\ta\tb\n", "pairs.tsv, line 2: the label is 'yes'"),
        ((HEADER + ROWS).replace("\t", ","), "pairs.tsv, line 1: should be the header"),
        (HEADER.replace("Quality", "index") + ROWS, "has no Quality column"),
    ],
)
def test_a_faulty_row_is_named(text, words):
    Path("pairs.tsv").write_text(text)
    assert words in data_problems(*SMALL, "task.train_files=pairs.tsv")


def test_long_pairs_are_cut_evenly_and_counted():
    Path("pairs.tsv").write_text(f"1\t1\t2\t{'a ' * 30}\t{'b ' * 30}\n0\t1\t2\ta\t{'b ' * 30}\n")
    data = prepared_task(*SMALL, "task.train_files=pairs.tsv")
    assert [data.main.examples[n]["segments"].sum() - 1 for n in range(2)] == [10, 20]
    assert data.cache.notes == ["train data: 2 of 2 pairs are cut to task.sequence_length"]


def test_scores_come_from_summed_counts():
    outcomes = [(1, 1)] * 3 + [(1, 0)] * 2 + [(0, 1)] + [(0, 0)] * 4 + [(-1, 1)]
    rows = (({"label": label}, np.int32(guess)) for label, guess in outcomes)
    scores = prepared_task(*SMALL).task.score(Results(rows, Path()))
    assert scores == {"accuracy": 0.7, "f1": pytest.approx(2 / 3), "pairs": 10}


@pytest.mark.slow
def test_it_learns_and_then_predicts_an_unlabelled_file_in_another_layout():
    Path("pairs.tsv").write_text(HEADER + ROWS)
    rows = [f"{100 + n}{row[1:]}\n" for n, row in enumerate(ROWS.splitlines()[:5])]
    Path("test.tsv").write_text(HEADER.replace("Quality", "index") + "".join(rows))
    folder = train(
        *(*SMALL, "task.train_files=pairs.tsv", "task.eval_files=pairs.tsv", "train.steps=80"),
        *("schedule.learning_rate=0.01", "task.model.init_std=0.1"),
        *("validation.task.eval_files=test.tsv", "validation.task.sequence_length=32"),
        *("validation.execution_mode=pipeline", "validation.batch.micro=2"),
    )
    metrics = folder.status().metrics
    assert (metrics["eval_accuracy"], metrics["eval_pairs"]) == (1, 16)
    assert ("validation_loss" in metrics, metrics["validation_latency_p99_ms"] > 0) == (False, True)
    with (folder.path / "validation" / "predictions.tsv").open() as file:
        predicted = [tuple(row.values()) for row in csv.DictReader(file, delimiter="\t")]
    assert predicted == [(str(100 + n), str(n % 2)) for n in range(5)]
    assert (folder.config().batch.micro, folder.config().task.sequence_length) == (None, 24)
