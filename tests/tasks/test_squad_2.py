import json
from pathlib import Path

import numpy as np
import pytest

from launcher.tasks.bert.vocabulary import SPECIAL_TOKENS
from launcher.tasks.protocol import Results
from tests.helpers import prepared_task, train

WORDS = [f"w{n}" for n in range(30)]
PASSAGE = " ".join(WORDS)
SMALL = ("task=squad", "task.sequence_length=24", "task.stride=8", "task.vocab_file=vocab.txt")
SCORING = (*SMALL, "task.eval_files=q.json", "inference.enabled=true")

# What compute_predictions_logits and squad_evaluate of Transformers 4.46.3 give for `noisy`, by
# threshold. The best scores are squad_evaluate's for the best spans, with the null odds.
AT_THRESHOLD = {
    "null": (
        [
            "w9 w10",
            "w17 w18 w19 w20 w21 w22",
            "w4 w5",
            "w22 w23 w24 w25 w26 w27 w28",
            "w8 w9",
            "w10 w11",
            "w3 w4 w5 w6 w7",
            "w14 w15 w16 w17",
            "w9 w10 w11 w12 w13 w14 w15 w16 w17",
            "w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15 w16 w17 w18",
            "w20 w21 w22 w23",
            "w15 w16 w17 w18 w19 w20 w21 w22 w23",
            "w13 w14 w15 w16",
            "w26 w27",
        ],
        {
            "exact_match": 28.5714,
            "f1": 43.29,
            "questions": 14,
            "HasAns_exact": 44.4444,
            "HasAns_f1": 67.3401,
            "HasAns_total": 9,
            "NoAns_exact": 0.0,
            "NoAns_f1": 0.0,
            "NoAns_total": 5,
        },
    ),
    "-1.5": (
        [
            "",
            "w17 w18 w19 w20 w21 w22",
            "w4 w5",
            "",
            "w8 w9",
            "w10 w11",
            "w3 w4 w5 w6 w7",
            "w14 w15 w16 w17",
            "w9 w10 w11 w12 w13 w14 w15 w16 w17",
            "",
            "w20 w21 w22 w23",
            "w15 w16 w17 w18 w19 w20 w21 w22 w23",
            "",
            "w26 w27",
        ],
        {
            "exact_match": 57.1429,
            "f1": 71.8615,
            "questions": 14,
            "HasAns_exact": 44.4444,
            "HasAns_f1": 67.3401,
            "HasAns_total": 9,
            "NoAns_exact": 80.0,
            "NoAns_f1": 80.0,
            "NoAns_total": 5,
        },
    ),
}
BEST = {
    "best_exact": 64.2857,
    "best_exact_thresh": -5.4011,
    "best_f1": 79.0043,
    "best_f1_thresh": -5.2252,
}
NULL_ODDS = [
    -0.2363,
    -5.9647,
    -6.257,
    -0.0885,
    -5.4011,
    -6.4204,
    -1.9106,
    -5.2252,
    -6.7332,
    -0.7569,
    -8.5434,
    -7.0282,
    -0.269,
    -8.1771,
]


def question(n):
    text = " ".join(WORDS[2 * n : 2 * n + 2])
    answers = [{"text": text, "answer_start": PASSAGE.index(text)}] if n % 3 else []
    return {"id": f"q{n}", "question": f"w{n} ?", "answers": answers, "is_impossible": not answers}


def write(change=lambda entry: entry, **fields):
    qas = [change(question(n)) for n in range(14)]
    content = {**fields, "data": [{"paragraphs": [{"context": PASSAGE, "qas": qas}]}]}
    Path("q.json").write_text(json.dumps(content))
    Path("vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, "?", *WORDS]))


def noisy(data):
    """Each example with logits that often find its span, and often miss."""
    random = np.random.RandomState(3)
    for index in range(len(data.main)):
        example, logits = data.main.examples[index], random.normal(size=(2, 24))
        logits[[0, 1], example["span"]] += 2.5
        yield example, logits


def scored(*overrides):
    data = prepared_task(*SCORING, *overrides)
    return data.task.score(Results(noisy(data), Path()))


def read(name):
    return list(json.loads(Path(name).read_bytes()).values())


@pytest.mark.parametrize("threshold", ["null", "-1.5"])
def test_answers_and_scores_equal_those_of_transformers(threshold):
    write()
    predictions, scores = AT_THRESHOLD[threshold]
    assert scored(f"task.null_threshold={threshold}") == pytest.approx(scores | BEST, abs=1e-3)
    assert read("predictions.json") == predictions
    assert read("null_odds.json") == pytest.approx(NULL_ODDS, abs=1e-3)
    best = [answers[0]["text"] for answers in read("nbest_predictions.json")]
    assert best == AT_THRESHOLD["null"][0]


def test_the_best_threshold_gives_the_best_score():
    write()
    first = scored()
    again = scored(f"task.null_threshold={first['best_f1_thresh']}")
    assert again["f1"] == pytest.approx(first["best_f1"])


def test_an_empty_list_of_answers_is_enough_in_version_2():
    write()
    expected = scored()
    write(lambda entry: {key: entry[key] for key in ("id", "question", "answers")}, version="v2.0")
    assert scored() == expected


def test_a_test_set_gets_empty_answers_and_no_scores():
    def unlabelled(entry):
        return {"id": entry["id"], "question": entry["question"], "answers": []}

    write(unlabelled)
    assert scored() == {}
    assert all(read("predictions.json"))
    assert scored("task.null_threshold=-99") == {}
    assert not any(read("predictions.json"))


def test_an_unanswerable_question_trains_towards_cls():
    write()
    data = prepared_task(*SMALL, "task.train_files=q.json")
    windows = [example for example, _ in noisy(data) if example["question"] % 3 == 0]
    assert [each["span"].tolist() for each in windows] == [[0, 0]] * 15
    assert all(data.task.counts(each) == {"start": 1, "end": 1} for each in windows)


@pytest.mark.slow
def test_a_model_learns_when_to_give_no_answer():
    write()
    Path("judge.py").write_text(
        "import json, sys\n"
        "asked = json.load(open(sys.argv[1]))['data'][0]['paragraphs'][0]['qas']\n"
        "count = sum(each['is_impossible'] for each in asked)\n"
        "print(json.dumps({'exact': count, 'f1': len(asked)}, indent=2))"
    )
    metrics = (
        train(
            *(*SMALL, "task.train_files=q.json", "task.eval_files=q.json", "train.steps=300"),
            *("task.model={hidden_size:32,dropout:0,attention_dropout:0,init_std:0.2}",),
            *("schedule.learning_rate=0.005", "task.evaluation_script_file=judge.py"),
        )
        .status()
        .metrics
    )
    assert min(metrics["eval_HasAns_f1"], metrics["eval_NoAns_f1"]) > 75
    assert (metrics["eval_script_exact_match"], metrics["eval_script_f1"]) == (5, 14)
