"""BERT's weights, sizes and tokenizer as Transformers names them."""

import json
import re
from typing import Any

import numpy as np
from tokenizers import decoders, processors

from launcher.errors import refuse
from launcher.tasks.bert import names
from launcher.tasks.bert.pretrained_settings import MODEL_KEYS
from launcher.tasks.bert.settings import BertModelSettings
from launcher.tasks.bert.vocabulary import Vocabulary
from launcher.tasks.protocol import Tensors

ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh", "gelu_sigmoid": "quick_gelu"}
TABLES = {ours: theirs for theirs, ours in names.TABLES.items()}
HEADS = ("cls.", "qa_outputs", "classifier", "pre_classifier")


def exported(tensors: Tensors, is_distilled: bool) -> Tensors:
    """Under BERT's names, or DistilBERT's. What ours leaves out and theirs needs is zeros."""
    body, layers = ("distilbert", "transformer") if is_distilled else ("bert", "encoder")
    theirs = {}
    for name, tensor in _completed(tensors, is_distilled).items():
        if name in TABLES:
            theirs[f"{body}.{TABLES[name]}.weight"] = tensor
            continue
        layer, rest = name.split(".", 2)[1:] if name.startswith("layers.") else ("", name)
        module, _, leaf = rest.replace("pair_head.pooler", "nsp_head.pooler").rpartition(".")
        first, *others = names.MODULES[module]
        own = others[0] if is_distilled and others and others[0] else first
        prefix = (
            f"{body}.{layers}.layer.{layer}." if layer else f"{body}." * (not own.startswith(HEADS))
        )
        theirs[f"{prefix}{own}.{'bias' if leaf == 'bias' else 'weight'}"] = tensor.T
    return theirs


def _completed(tensors: Tensors, is_distilled: bool) -> Tensors:
    tensors = dict(tensors)
    for name in [name for name in tensors if re.search(r"attention\.\w+\.kernel$", name)]:
        tensors.setdefault(f"{name[:-6]}bias", np.zeros_like(tensors[name][0]))
    for name in [name for name in tensors if ".qkv." in name]:
        thirds = np.split(tensors.pop(name), 3, axis=-1)
        tensors |= {
            name.replace("qkv", x): y
            for x, y in zip(("query", "key", "value"), thirds, strict=True)
        }
    if (words := tensors.get(names.WORDS)) is not None:
        if not is_distilled:
            tensors.setdefault(names.SEGMENTS, np.zeros_like(words[:2]))
        if "nsp_head.classifier.bias" in tensors:
            tensors.setdefault("mlm_head.bias", np.zeros_like(words[:, 0]))
    return tensors


def config(
    sizes: BertModelSettings, vocab_size: int, head: str, is_distilled: bool
) -> dict[str, Any]:
    refuse(
        f"--format hf: Transformers' BERT has no {what}; use --format onnx"
        for what, is_used in {
            "such leaky_relu": sizes.activation == "leaky_relu" and sizes.relu_leak != 0.01,
            "relu pooler beside segments": is_distilled and sizes.segments,
            "relu pooler with this layer_norm_eps": is_distilled and sizes.layer_norm_eps != 1e-12,
        }.items()
        if is_used
    )
    values = sizes.model_dump() | {
        "vocab_size": vocab_size,
        "ff_size": sizes.ff_size or 4 * sizes.hidden_size,
        "activation": ACTIVATIONS.get(sizes.activation, sizes.activation),
    }
    family = "DistilBert" if is_distilled else "Bert"
    named = {theirs[-is_distilled]: values[ours] for ours, theirs in MODEL_KEYS.items()}
    return {"model_type": family.lower(), "architectures": [f"{family}For{head}"], **named}


def tokenizer_files(
    vocabulary: Vocabulary, max_length: int, has_segments: bool
) -> dict[str, bytes]:
    """The very tokenizer that the run has used, with the marks that it puts around a pair."""
    settings, tokenizer = vocabulary.tokenization.settings, vocabulary.tokenizer()
    special = settings.special_tokens
    tokenizer.post_processor = processors.BertProcessing(
        (special.sep, vocabulary.sep), (special.cls, vocabulary.cls)
    )
    tokenizer.decoder = decoders.WordPiece(settings.subword_prefix)
    described = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_length,
        "model_input_names": ["input_ids", *["token_type_ids"] * has_segments, "attention_mask"],
        "do_lower_case": vocabulary.tokenization.lowercase,
        "split_special_tokens": settings.split_special_tokens,
        **{f"{kind}_token": token for kind, token in special},
    }
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(described, indent=2).encode(),
    }
