"""Between Transformers' tensors and ours. A matrix is stored there the other way round."""

import re

import numpy as np

from launcher.tasks.protocol import Tensors

ENDS = {
    "embedding.table": "model.embed_tokens.weight",
    "head.norm.scale": "model.norm.weight",
    "head.table": "lm_head.weight",
}
MODULES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
OUR_ENDS = {theirs.removeprefix("model."): ours for ours, theirs in ENDS.items()}
OUR_MODULES = {theirs: ours for ours, theirs in MODULES.items()}


def imported(tensors: Tensors) -> Tensors:
    """Views under our names, which read nothing. A name that is ours, or is unknown, stays."""
    ours = {}
    for name, tensor in tensors.items():
        short = name.removeprefix("model.")
        found = re.fullmatch(r"(layers\.\d+)\.(.+)\.(weight|bias)", short)
        if found and found[2] in OUR_MODULES:
            leaf = "bias" if found[3] == "bias" else "kernel" if tensor.ndim == 2 else "scale"
            ours[f"{found[1]}.{OUR_MODULES[found[2]]}.{leaf}"] = tensor.T
        else:
            ours[OUR_ENDS.get(short, name)] = tensor
    return ours


def exported(tensors: Tensors, lora_scale: float) -> Tensors:
    """Under Transformers' names, with each adapter added to its matrix."""
    theirs = {ENDS[name]: tensor for name, tensor in tensors.items() if name in ENDS}
    for name, tensor in tensors.items():
        if name in ENDS or ".lora_" in name:
            continue
        layer, module, leaf = name.rsplit(".", 2)
        if leaf == "kernel" and f"{layer}.{module}.lora_a" in tensors:
            down, up = (tensors[f"{layer}.{module}.lora_{each}"] for each in "ab")
            tensor = np.asarray(tensor, np.float32) + np.float32(lora_scale) * down @ up
        theirs[f"model.{layer}.{MODULES[module]}.{'bias' if leaf == 'bias' else 'weight'}"] = (
            tensor.T
        )
    return theirs
