"""Speed and peak memory in fine-tuning, with no layout keys, beside Transformers' Trainer.

All make one pass over the same random questions, at length 384 and batch 16, and the first two
steps do not count. Ours is the start of a long run. The Trainer pads each batch to its longest,
and with `group_by_length` also makes each batch of questions of like length.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, arrivals, matrix_rate, measure, sized, spread

from launcher.tasks.preparing import InvalidItems
from launcher.tasks.squad.questions import read_questions, write_questions

TINY = "google/bert_uncased_L-2_H-128_A-2"
# Each model, with the steps to make.
ON_A_CPU = sized({TINY: 40, "sentence-transformers/all-MiniLM-L6-v2": 6}, short={TINY: 4})
ON_A_GPU = {"google-bert/bert-base-uncased": 400}
BUCKETS = "execution_mode.length_buckets=[128,160,192,256]"  # on a GPU the launcher chooses none


def ours(model, file, precision, is_gpu, steps):
    words = ["task=squad", f"task.init_from={model}", f"task.train_files={file}", *ONLY_TRAINING]
    words += [f"precision={precision}", "log.every_steps=1", f"train.steps={sized(5000, short=5)}"]
    words += ["hardware=gpu", BUCKETS] * is_gpu
    with tempfile.TemporaryDirectory() as folder:
        command = [*LAUNCHER, *words, f"output_dir={folder}", f"cache_dir={file.parent}/cache"]
        times, peak = arrivals(command, steps)
    return 16 * len(times[2:]) / (times[-1] - times[1]), peak


def theirs(python, model, file, precision, is_gpu, *flags):
    peer, result = Path(__file__).parent / "peer" / "squad.py", file.with_suffix(".speed")
    flags += f"--train={file}", f"--precision={precision}", "--speed", *["--gpu"] * is_gpu
    _, peak = measure([python, peer, model, file, result, *flags])
    found = json.loads(result.read_bytes())
    return found["examples_per_second"], peak, found["flops_per_example"]


def compare(options, model, file, precision, steps, peak_flops):
    case, rounds = (model, file, precision, options.gpu), []
    for _ in range(options.rounds):
        rounds.append((ours(*case, steps), theirs(options.peer_python, *case)))
    speeds, peaks = ([own[n] / peer[n] for own, peer in rounds] for n in (0, 1))
    rate, flops = statistics.median(own[0] for own, _ in rounds), rounds[0][1][2]
    line = f"{model}, {precision}: {rate:.3g} examples/s, {spread(speeds)} times the Trainer's"
    line += f", in {peaks[0]:.2f} of its memory with an empty cache"
    line += f" and {statistics.median(peaks[1:]):.2f} after" if peaks[1:] else ""
    if not options.gpu:
        line += f"; {rate * flops / peak_flops:.0%} of the matrix rate"
    if precision == "float32" and sized(True, short=False):
        grouped = theirs(options.peer_python, *case, "--group-by-length")[0]
        line += f"; {rounds[-1][0][0] / grouped:.2f} times the Trainer's with group_by_length"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python")
    parser.add_argument("train_file", type=Path)
    parser.add_argument("--rounds", type=int, default=sized(3, short=1))
    parser.add_argument("--gpu", action="store_true", help="BERT-base, beside compiled PyTorch")
    options = parser.parse_args()
    invalid = InvalidItems("question", skip_invalid=False)
    questions, peak_flops = read_questions([options.train_file], True, invalid), matrix_rate()
    print(f"the matrix rate: {peak_flops / 1e9:.0f} GFLOP/s")
    for model, steps in (ON_A_GPU if options.gpu else ON_A_CPU).items():
        with tempfile.TemporaryDirectory() as folder:
            some = random.Random(0).sample(questions, 16 * steps)
            write_questions(file := Path(folder, "some.json"), some)
            for precision in sized(["float32", "bfloat16"], short=["float32"]):
                compare(options, model, file, precision, steps, peak_flops)


if __name__ == "__main__":
    main()
