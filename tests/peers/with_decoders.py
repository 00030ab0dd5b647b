"""Runs in the peers' Python. `make` saves tiny decoders, and `record` what some folders compute."""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers as hf

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 97}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 48, "initializer_range": 0.2}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0, **STRETCHED}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES, rope_parameters=LLAMA3, attention_bias=True, mlp_bias=True),
    "qwen2": hf.Qwen2Config(
        **SIZES, rope_parameters={"rope_type": "yarn", **STRETCHED}, tie_word_embeddings=True
    ),
    "mistral": hf.MistralConfig(
        **SIZES,
        rope_parameters={"rope_type": "linear", "factor": 2.0},
        sliding_window=5,
        head_dim=12,
    ),
}


def make():
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        model = hf.AutoModelForCausalLM.from_config(config)
        for weight in (each for each in model.parameters() if each.ndim == 1):
            weight.data += torch.randn_like(weight) / 5
        model.save_pretrained(name)


def record(name, source, ids, with_gradients):
    model, loading = hf.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values()), loading
    outputs = model(ids, labels=ids)
    found = {"logits": outputs.logits[0].detach(), "loss": outputs.loss.detach()}
    if with_gradients:
        outputs.loss.backward()
        found |= {name: weight.grad for name, weight in model.named_parameters()}
        greedy = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
        for length in (3, 9):
            found[f"sample{length}"] = model.generate(ids[:, :length], **greedy)[0, length:]
    safetensors.torch.save_file(
        {k: x.contiguous() for k, x in found.items()}, f"{name}.safetensors"
    )


def main(jobs):
    for name, job in jobs.items():
        ids = job.get("ids")
        if ids is None:
            tokenizer = hf.AutoTokenizer.from_pretrained(job["source"])
            ids = tokenizer.apply_chat_template(job["messages"])["input_ids"]
            Path(f"{name}.json").write_text(json.dumps(ids))
        record(name, job["source"], torch.tensor([ids]), job.get("gradients"))


if __name__ == "__main__":
    if sys.argv[2:] == ["make"]:
        make()
    main(json.loads(sys.argv[1]))
