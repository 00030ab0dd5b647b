"""Runs in the peers' Python: saves each model, with its logits and gradients on inputs.json."""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers as hf


def record(name, model, tokenizer, inputs, labels, logit_names):
    model.eval().save_pretrained(name)
    tokenizer.save_pretrained(name)
    outputs = model(**inputs)
    # Without padding, which Transformers would count among a span's possible ends.
    length = int(inputs["attention_mask"].sum())
    cut = {name: x[:, :length] if x.ndim == 2 else x for name, x in (inputs | labels).items()}
    model(**cut).loss.backward()
    gradients = {n: p.grad.contiguous() for n, p in model.named_parameters() if p.grad is not None}
    safetensors.torch.save_file(gradients, f"{name}-gradients.safetensors")
    logits = {key: outputs[key].detach().contiguous() for key in logit_names}
    safetensors.torch.save_file(logits, f"{name}-logits.safetensors")


def main(source):
    torch.manual_seed(0)
    given = json.loads(Path("inputs.json").read_bytes())
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer([given["first"]], [given["second"]], padding="max_length", max_length=32)
    Path("tokens.json").write_text(json.dumps(dict(inputs)))
    inputs = {name: torch.tensor(rows) for name, rows in inputs.items()}

    words = torch.full((1, 32), -100)
    words[0, given["positions"]] = torch.tensor(given["labels"])
    one, (start, end) = torch.tensor([1]), torch.tensor(given["span"])[:, None]
    heads = {
        "bert_pretraining": (
            hf.BertForPreTraining,
            {"labels": words, "next_sentence_label": one},
            ["prediction_logits", "seq_relationship_logits"],
        ),
        "squad": (
            hf.BertForQuestionAnswering,
            {"start_positions": start, "end_positions": end},
            ["start_logits", "end_logits"],
        ),
        "mrpc": (hf.BertForSequenceClassification, {"labels": one}, ["logits"]),
    }
    for name, (kind, labels, logit_names) in heads.items():
        record(name, kind.from_pretrained(source), tokenizer, inputs, labels, logit_names)

    sizes = hf.DistilBertConfig(dim=32, n_layers=3, n_heads=4, hidden_dim=48, initializer_range=0.2)
    del inputs["token_type_ids"]
    model = hf.DistilBertForSequenceClassification(sizes)
    record("distilbert", model, tokenizer, inputs, {"labels": one}, ["logits"])


if __name__ == "__main__":
    main(sys.argv[1])
