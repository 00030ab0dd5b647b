"""From the tensor names of Transformers, Google's checkpoints and Graphcore's BERT to ours."""

import re

import numpy as np

from launcher.tasks.protocol import Tensors

WORDS, POSITIONS = "word_embedding.table", "input_embedding.positions"
SEGMENTS = "input_embedding.segments"

TABLES = {
    "embeddings.word_embeddings": WORDS,
    "embeddings.position_embeddings": POSITIONS,
    "embeddings.token_type_embeddings": SEGMENTS,
}
# Each of ours with BERT's name, and then DistilBERT's or Google's.
MODULES = {
    "input_embedding.norm": ["embeddings.LayerNorm"],
    "mlm_transform.dense": ["cls.predictions.transform.dense", "vocab_transform"],
    "mlm_transform.norm": ["cls.predictions.transform.LayerNorm", "vocab_layer_norm"],
    "mlm_head": ["cls.predictions", "vocab_projector"],
    "nsp_head.pooler": ["pooler.dense", "pre_classifier"],
    "nsp_head.classifier": ["cls.seq_relationship"],
    "span_head": ["qa_outputs", "cls.squad"],
    "pair_head.classifier": ["classifier", ""],
    "attention.query": ["attention.self.query", "attention.q_lin"],
    "attention.key": ["attention.self.key", "attention.k_lin"],
    "attention.value": ["attention.self.value", "attention.v_lin"],
    "attention.output": ["attention.output.dense", "attention.out_lin"],
    "attention_norm": ["attention.output.LayerNorm", "sa_layer_norm"],
    "ff_in": ["intermediate.dense", "ffn.lin1"],
    "ff_out": ["output.dense", "ffn.lin2"],
    "ff_norm": ["output.LayerNorm", "output_layer_norm"],
}
OUR_MODULES = {theirs: ours for ours, names in MODULES.items() for theirs in names}
LEAVES = {
    **dict.fromkeys(["weight", "output_weights", "kernel"], "kernel"),
    **dict.fromkeys(["bias", "output_bias", "beta"], "bias"),
    "gamma": "scale",
}
STORED_TRANSPOSED = ("weight", "output_weights")

GRAPHCORE = {
    "Embedding/Embedding_Dict": WORDS,
    "Embedding/Positional_Dict": POSITIONS,
    "Embedding/Segment_Dict": SEGMENTS,
    "Embedding/Gamma": "input_embedding.norm.scale",
    "Embedding/Beta": "input_embedding.norm.bias",
    "Attention/QKV": "attention.qkv.kernel",
    "Attention/Out": "attention.output.kernel",
    "Attention/Gamma": "attention_norm.scale",
    "Attention/Beta": "attention_norm.bias",
    "FF/1/W": "ff_in.kernel",
    "FF/1/B": "ff_in.bias",
    "FF/2/W": "ff_out.kernel",
    "FF/2/B": "ff_out.bias",
    "FF/Gamma": "ff_norm.scale",
    "FF/Beta": "ff_norm.bias",
    "CLS/LMPredictionW": "mlm_transform.dense.kernel",
    "CLS/LMPredictionB": "mlm_transform.dense.bias",
    "CLS/Gamma": "mlm_transform.norm.scale",
    "CLS/Beta": "mlm_transform.norm.bias",
    "MLM/ProjectionB": "mlm_head.bias",
    "NSP/PoolW": "nsp_head.pooler.kernel",
    "NSP/PoolB": "nsp_head.pooler.bias",
    "NSP/NspW": "nsp_head.classifier.kernel",
    "NSP/NspB": "nsp_head.classifier.bias",
    "Squad/SquadW": "span_head.kernel",
    "Squad/SquadB": "span_head.bias",
}

LAYER = re.compile(r"(?:Layer|(?:encoder|transformer)\.layer[._])(\d+)[./]")


def renamed(tensors: Tensors, width: int) -> Tensors:
    """The tensors under our names. A name that is ours already, or is unknown, stays."""
    ours = {}
    for name, tensor in tensors.items():
        new_name, tensor = _from_graphcore(name, tensor, width) or _from_others(name, tensor)
        ours[new_name] = tensor
    return _with_fused_attention(ours)


def _split_layer(name: str) -> tuple[str, str]:
    match = LAYER.match(name)
    return (f"layers.{match[1]}.", name[match.end() :]) if match else ("", name)


def _from_graphcore(name: str, tensor: np.ndarray, width: int) -> tuple[str, np.ndarray] | None:
    layer, rest = _split_layer(name)
    if rest not in GRAPHCORE:
        return None
    # Pretraining stores the word table as its projection reads it.
    is_transposed = GRAPHCORE[rest] == WORDS and tensor.shape[0] == width != tensor.shape[-1]
    return layer + GRAPHCORE[rest], tensor.T if is_transposed else tensor


def _from_others(name: str, tensor: np.ndarray) -> tuple[str, np.ndarray]:
    layer, rest = _split_layer(re.sub(r"^(distil)?bert\.", "", name.replace("/", ".")))
    if table := TABLES.get(rest.removesuffix(".weight")):
        return table, tensor
    module, _, leaf = rest.rpartition(".")
    is_top_level = not module and not leaf.startswith("output_")
    if module not in OUR_MODULES or leaf not in LEAVES or is_top_level:
        return name, tensor
    own_leaf = "scale" if leaf == "weight" and tensor.ndim == 1 else LEAVES[leaf]
    tensor = tensor.T if leaf in STORED_TRANSPOSED else tensor
    return f"{layer}{OUR_MODULES[module]}.{own_leaf}", tensor


def _with_fused_attention(tensors: Tensors) -> Tensors:
    for name in [name for name in tensors if ".attention.query." in name]:
        names = [name.replace("query", each) for each in ("query", "key", "value")]
        if len({tensors[each].shape if each in tensors else None for each in names}) == 1:
            fused = np.concatenate([tensors.pop(each) for each in names], axis=-1)
            tensors[name.replace("query", "qkv")] = fused
    return tensors
