import copy
import json
from pathlib import Path

import numpy as np
import pytest

from launcher.tasks.protocol import Results
from launcher.tasks.squad.scores import match_and_f1, words_of
from tests.helpers import TINY_BERT, data_problems, from_hub, oracle, prepared_task, shared, train

PASSAGE = "Ölmühle Nord, in 東京, opened in 1742. " + "It ground seed for oil. " * 6 + "Ada ran it."
QUESTIONS = [
    {
        "id": f"q{n}",
        "question": f"Question {n}?",
        "answers": [{"text": t, "answer_start": PASSAGE.index(t)}],
    }
    for n, t in enumerate(["Ölmühle Nord", "東京", "1742", "Ada", "seed for oil"])
]
SMALL = ("task=squad", "task.sequence_length=32", "task.stride=12", "task.model.hidden_size=16")
SCORING = (*SMALL, "task.eval_files=q.json", "inference.enabled=true")


def write(questions=QUESTIONS, encode=str.encode):
    content = {"data": [{"paragraphs": [{"context": PASSAGE, "qas": questions}]}]}
    Path("q.json").write_bytes(encode(json.dumps(content, indent=1, ensure_ascii=False)))


def scored(data, logits_of):
    examples = (data.main.examples[index] for index in range(len(data.main)))
    return data.task.score(Results(((each, logits_of(each)) for each in examples), Path()))


def peaked(example):
    places, (start, end) = np.arange(len(example["tokens"])), example["span"]
    return np.array(
        [-abs(places - start) - 0.001 * places, -1.3 * abs(places - end) - 0.0007 * places]
    )


def test_features_and_answers_equal_the_oracle():
    expected = oracle("squad_oracle.json")
    Path("q.json").write_text(json.dumps(expected["input"]))
    words = (f"task.vocab_file={from_hub(TINY_BERT)}/vocab.txt", "task.sequence_length=128")
    data = prepared_task("task=squad", "task.eval_files=q.json", "inference.enabled=true", *words)
    assert len(data.main) == len(expected["features"])
    for index, wanted in enumerate(expected["features"]):
        found = data.main.examples[index]
        assert (list(found["tokens"]), list(found["segments"])) == (
            wanted["indices"],
            wanted["segments"],
        )
        assert (found["length"], *found["span"]) == (
            wanted["seq_pad_idx"],
            wanted["start"],
            wanted["end"],
        )
    assert scored(data, peaked) == {"exact_match": 100, "f1": 100, "questions": 2}
    assert json.loads(Path("predictions.json").read_bytes()) == expected["predictions"]
    best = json.loads(Path("nbest_predictions.json").read_bytes())
    for id, answers in expected["nbest_first3"].items():
        assert best[id][:3] == [pytest.approx(answer) for answer in answers]


@pytest.mark.parametrize("language", ["es", "zh"])
def test_true_spans_come_back_as_the_original_text_in_other_scripts(language):
    files = f"task.eval_files={shared(f'squad/xquad.{language}.json')}"
    words = (f"task.vocab_file={from_hub(TINY_BERT)}/vocab.txt", "task.max_answer_length=99")
    scores = scored(prepared_task("task=squad", files, "inference.enabled=true", *words), peaked)
    # A few answers start or end within a token.
    assert (scores["questions"], scores["exact_match"] > 97) == (1190, True)


def test_scores_follow_squads_definition():
    def score(guess, *truths):
        return match_and_f1([(words_of(guess), [words_of(truth) for truth in truths])])

    assert score("The  U.S. Navy!", "army", "us navy") == {"exact_match": 100, "f1": 100}
    assert score("big big cat", "a big dog ran off") == {
        "exact_match": 0,
        "f1": pytest.approx(200 / 7),
    }


def test_every_question_counts_once_whatever_the_batch():
    write()
    Path("judge.py").write_text(
        "import json, sys; print('{chatter}')\n"
        "asked, said = (json.load(open(name, 'rb')) for name in sys.argv[1:])\n"
        "asked = asked['data'][0]['paragraphs'][0]['qas']\n"
        "print(json.dumps({'f1': len(asked), 'exact_match': len(said)}))"
    )
    first = train(*SCORING, "batch.micro=1", "task.evaluation_script_file=judge.py")
    write(encode=lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    second = train(*SCORING, "batch.micro=4", "batch.replicas=2", "batch.device_iterations=2")
    one, other = (each.status().metrics for each in (first, second))
    assert (one["eval_questions"], one["eval_script_f1"], one["eval_script_exact_match"]) == (
        5,
        5,
        5,
    )
    for name in ("eval_questions", "eval_f1", "eval_loss"):
        assert other[name] == pytest.approx(one[name])
    one, other = ((x.path / "eval" / "predictions.json").read_bytes() for x in (first, second))
    assert one == other
    assert all(text in PASSAGE or text == "empty" for text in json.loads(one).values())


def test_questions_without_answers_get_predictions_and_no_scores():
    write([{"id": 7, "question": "Who?"}])
    data = prepared_task(*SCORING)
    assert scored(data, lambda _: np.eye(32)[[5, 5]]) == {}
    assert list(json.loads(Path("predictions.json").read_bytes())) == ["7"]
    assert "question 7: has no answer to train on" in data_problems(
        *SMALL, "task.train_files=q.json"
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"answers": [{"text": "1742", "answer_start": 3}]},
            "points at 'ühle', not at the answer '1742'; it is at 31",
        ),
        ({"answers": [{"text": "1742"}]}, "answers.0.answer_start is missing"),
        ({"question": None}, "question is null"),
        ({"is_impossible": True}, "is marked impossible, and has an answer"),
        ({"id": "q1"}, "has the id of another"),
    ],
)
def test_a_faulty_question_is_named_or_counted(change, words):
    questions = copy.deepcopy(QUESTIONS)
    questions[2] |= change
    write(questions)
    found = data_problems(*SCORING)
    assert (f"q.json, question {questions[2]['id']}: " in found, words in found) == (True, True), (
        found
    )
    data = prepared_task(*SCORING, "task.skip_invalid=true")
    assert scored(data, peaked).items() >= {"exact_match": 100, "f1": 100, "questions": 4}.items()
    assert "left out 1 faulty question" in data.cache.notes[0]


def test_a_broken_script_is_met_before_the_run():
    write()
    Path("judge.py").write_text("print('all good')")
    assert "printed 'all good" in data_problems(*SCORING, "task.evaluation_script_file=judge.py")
