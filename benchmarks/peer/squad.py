"""SQuAD with Transformers alone: its tokenizer's windows, its Trainer, and the usual decoding.

squad.py MODEL QUESTIONS.json PREDICTIONS.json [--train FILE ...]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers

N_BEST, LONGEST_ANSWER = 20, 30


def read(file):
    articles = json.loads(Path(file).read_bytes())["data"]
    return [(q, p["context"]) for a in articles for p in a["paragraphs"] for q in p["qas"]]


def windows(tokenizer, question, passage, length, step):
    """Transformers calls the overlap its stride, so that follows from the step between windows."""
    text = question["question"].strip()
    room = length - len(tokenizer.tokenize(text)) - 3
    encoded = tokenizer(
        text,
        passage,
        truncation="only_second",
        max_length=length,
        stride=max(room - step, 0),
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    for number, offsets in enumerate(encoded["offset_mapping"]):
        inputs = {k: encoded[k][number] for k in tokenizer.model_input_names if k in encoded}
        sides = encoded.sequence_ids(number)
        yield inputs, {n: span for n, span in enumerate(offsets) if sides[n] == 1}


def labelled(inputs, spans, answer):
    start, stop = answer["answer_start"], answer["answer_start"] + len(answer["text"])
    touched = [n for n, (left, right) in spans.items() if left < stop and right > start]
    is_whole = touched and spans[touched[0]][0] <= start and spans[touched[-1]][1] >= stop
    first, last = (touched[0], touched[-1]) if is_whole else (0, 0)
    return inputs | {"start_positions": first, "end_positions": last}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *arguments, **keywords):
        self.times.append(time.perf_counter())


def train(model, tokenizer, options):
    data = [
        labelled(inputs, spans, question["answers"][0])
        for question, passage in read(options.train)
        for inputs, spans in windows(tokenizer, question, passage, options.length, options.step)
    ]
    with tempfile.TemporaryDirectory() as folder:
        recipe = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch,
            learning_rate=options.rate,
            num_train_epochs=options.epochs,
            warmup_steps=int(0.1 * options.epochs * (len(data) // options.batch)),
            weight_decay=0.01,
            dataloader_drop_last=True,
            train_sampling_strategy="group_by_length" if options.group_by_length else "random",
            seed=options.seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=not options.gpu,
            torch_compile=options.gpu,
            bf16=options.precision == "bfloat16",
        )
        clock = Clock()
        trainer = transformers.Trainer(
            model, recipe, train_dataset=data, processing_class=tokenizer
        )
        trainer.add_callback(clock)
        trainer.train()
    # Grouped batches begin with the longest, so leaving out the first two steps flatters them.
    speed = options.batch * len(clock.times[2:]) / (clock.times[-1] - clock.times[1])
    config, lengths = model.config, [len(each["input_ids"]) for each in data]
    weights = sum(each.numel() for each in model.base_model.encoder.parameters())
    width = config.num_hidden_layers * config.hidden_size
    flops = sum(n * (6 * weights + 12 * width * n) for n in lengths) / len(lengths)
    return {"examples_per_second": speed, "flops_per_example": flops}


@torch.no_grad()
def answer(model, tokenizer, question, passage, options):
    found = [(float("-inf"), "")]
    for inputs, spans in windows(tokenizer, question, passage, options.length, options.step):
        outputs = model(**{name: torch.tensor([row]) for name, row in inputs.items()})
        starts, ends = outputs.start_logits[0], outputs.end_logits[0]
        found += [
            (float(starts[first] + ends[last]), passage[spans[first][0] : spans[last][1]])
            for first in starts.argsort(descending=True)[:N_BEST].tolist()
            for last in ends.argsort(descending=True)[:N_BEST].tolist()
            if first in spans and last in spans and first <= last < first + LONGEST_ANSWER
        ]
    return max(found)[1]


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "questions", "predictions", "--train"):
        parser.add_argument(name)
    numbers = {"length": 384, "step": 128, "batch": 16, "rate": 1e-4, "epochs": 1, "seed": 0}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--group-by-length", action="store_true")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--speed", action="store_true", help="write examples/s, and no answers")
    options = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(options.model)
    if options.train:
        speed = train(model, tokenizer, options)
        if options.speed:
            Path(options.predictions).write_text(json.dumps(speed))
            return
    model.cpu().eval()
    predictions = {
        q["id"]: answer(model, tokenizer, q, p, options) for q, p in read(options.questions)
    }
    Path(options.predictions).write_text(json.dumps(predictions))


if __name__ == "__main__":
    main()
