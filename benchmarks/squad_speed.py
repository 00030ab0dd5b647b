"""Examples per second and peak memory in fine-tuning, beside Transformers' Trainer.

Both make one pass over the same random questions, at length 384 and batch 16, and the first two
steps do not count. The Trainer pads each batch to its longest.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, arrivals, measure, sized, spread

from launcher.tasks.preparing import InvalidItems
from launcher.tasks.squad.questions import read_questions, write_questions

TINY = "google/bert_uncased_L-2_H-128_A-2"
# Each model, with the steps to make.
ON_A_CPU = sized({TINY: 32, "sentence-transformers/all-MiniLM-L6-v2": 6}, short={TINY: 4})
ON_A_GPU = {"google-bert/bert-base-uncased": 400}
BUCKETS = f"execution_mode.length_buckets={sized('[128,160,192,256]', short='[256]')}"


def ours(model, file, precision, is_gpu):
    layout = ["hardware=gpu"] if is_gpu else ["batch.micro=1", "batch.replicas=2"]
    words = ["task=squad", f"task.init_from={model}", f"task.train_files={file}", "train.epochs=1"]
    words += [f"precision={precision}", "batch.global_size=16", "log.every_steps=1", BUCKETS]
    with tempfile.TemporaryDirectory() as folder:
        times, peak = arrivals([*LAUNCHER, *words, *layout, *ONLY_TRAINING, f"output_dir={folder}"])
    return 16 * len(times[2:]) / (times[-1] - times[1]), peak


def theirs(python, model, file, precision, is_gpu):
    peer, result = Path(__file__).parent / "peer" / "squad.py", file.with_suffix(".speed")
    flags = f"--train={file}", f"--precision={precision}", "--speed", *["--gpu"] * is_gpu
    _, peak = measure([python, peer, model, file, result, *flags])
    return float(result.read_text()), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python")
    parser.add_argument("train_file", type=Path)
    parser.add_argument("--rounds", type=int, default=sized(3, short=1))
    parser.add_argument("--gpu", action="store_true", help="BERT-base, beside compiled PyTorch")
    options = parser.parse_args()
    questions = read_questions(
        [options.train_file], True, InvalidItems("question", skip_invalid=False)
    )
    for model, steps in (ON_A_GPU if options.gpu else ON_A_CPU).items():
        with tempfile.TemporaryDirectory() as folder:
            write_questions(
                file := Path(folder, "some.json"), random.Random(0).sample(questions, 16 * steps)
            )
            for precision in sized(["float32", "bfloat16"], short=["float32"]):
                case = model, file, precision, options.gpu
                pairs = [
                    (ours(*case), theirs(options.peer_python, *case)) for _ in range(options.rounds)
                ]
                speeds, peaks = ([own[n] / peer[n] for own, peer in pairs] for n in (0, 1))
                rate = statistics.median(own[0] for own, _ in pairs)
                print(
                    f"{model}, {precision}: {rate:.3g} examples/s, {spread(speeds)} times the "
                    f"Trainer's, in {spread(peaks)} of its memory",
                    flush=True,
                )


if __name__ == "__main__":
    main()
