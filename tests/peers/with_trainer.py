"""Runs in the peers' Python: saves a model with a new head, trains it, and writes its losses.

It cuts the windows itself. Its batches are accumulated one example at a time, since Transformers
would count a batch's padding among a span's possible ends.
"""

import json
import sys
from pathlib import Path

import transformers as hf

sys.path.append(str(Path(__file__).parents[2] / "benchmarks" / "peer"))
from squad import labelled, read, windows

source, (length, stride, batch, steps) = sys.argv[1], map(int, sys.argv[2:])
hf.set_seed(0)
tokenizer = hf.AutoTokenizer.from_pretrained(source)
no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = hf.AutoModelForQuestionAnswering.from_pretrained(source, **no_dropout)
model.save_pretrained("first")
tokenizer.save_pretrained("first")
data = [
    labelled(inputs, spans, question["answers"][0])
    for question, passage in read("questions.json")
    for inputs, spans in windows(tokenizer, question, passage, length, stride)
]
recipe = hf.TrainingArguments(
    "trainer",
    per_device_train_batch_size=1,
    gradient_accumulation_steps=batch,
    max_steps=steps,
    learning_rate=5e-4,
    warmup_steps=steps // 10,
    weight_decay=0.01,
    train_sampling_strategy="sequential",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
)
trainer = hf.Trainer(model, recipe, train_dataset=data, processing_class=tokenizer)
trainer.train()
Path("losses.json").write_text(json.dumps([x for x in trainer.state.log_history if "loss" in x]))
