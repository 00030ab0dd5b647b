"""Fine-tunes BERT-Tiny on SQuAD here and with Transformers' Trainer, by one recipe.

squad_fine_tuning.py PEER_PYTHON TRAIN.json DEV.json [SEED]
"""

import json
import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, measure, sized

from launcher.tasks.preparing import InvalidItems
from launcher.tasks.squad.questions import read_questions
from launcher.tasks.squad.scores import scores_of

MODEL = "google/bert_uncased_L-2_H-128_A-2"
LENGTH, STEP, RATE = 192, 128, 5e-4
BATCH, EPOCHS = sized((16, 2), short=(2, 1))


def main(peer_python, train, dev, seed=0):
    questions = read_questions([Path(dev)], True, InvalidItems("question", skip_invalid=False))
    with tempfile.TemporaryDirectory() as scratch:
        ours = [
            *LAUNCHER,
            *("task=squad", f"task.init_from={MODEL}", f"output_dir={scratch}", f"seed={seed}"),
            *(f"task.train_files={train}", f"task.eval_files={dev}", "eval.every_steps=null"),
            *(f"task.sequence_length={LENGTH}", f"task.stride={STEP}", f"batch.micro={BATCH}"),
            *("schedule=polynomial", f"schedule.learning_rate={RATE}", f"train.epochs={EPOCHS}"),
            *sized([], short=["export=false"]),
        ]
        theirs = [
            *(peer_python, Path(__file__).parent / "peer" / "squad.py", MODEL, dev),
            *(f"{scratch}/peer.json", f"--train={train}", f"--length={LENGTH}", f"--step={STEP}"),
            *(f"--batch={BATCH}", f"--rate={RATE}", f"--epochs={EPOCHS}", f"--seed={seed}"),
        ]
        sides = {"launcher": (ours, "predictions.json"), "Trainer": (theirs, "peer.json")}
        found = []
        for name, (command, file) in sides.items():
            seconds, _ = measure(command)
            scores = scores_of(questions, json.loads(next(Path(scratch).rglob(file)).read_bytes()))
            print(f"{name}: F1 {scores['f1']:.2f}, EM {scores['exact_match']:.2f}, {seconds:.0f} s")
            found.append((scores["f1"], seconds))
    (own_f1, own_seconds), (peer_f1, peer_seconds) = found
    print(f"F1 difference {own_f1 - peer_f1:+.2f}; time ratio {own_seconds / peer_seconds:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
