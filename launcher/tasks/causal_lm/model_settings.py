"""The decoder's sizes, and their form in a Transformers config."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from launcher.config.fields import Count, Positive, Settings, invalid
from launcher.config.json_files import read_json_object
from launcher.config.values import Values, format_value
from launcher.errors import Problem, refuse

Architecture = Literal["llama", "qwen2", "mistral"]
RopeType = Literal["linear", "llama3", "yarn"]

DEFAULT_VOCAB_SIZE = 2048
# The keys that only one architecture has.
OWN_KEYS = {"llama": ("attention_bias", "mlp_bias"), "mistral": ("sliding_window",)}


class RopeScaling(Settings):
    """How rotary frequencies are stretched for a longer context, in Transformers' names."""

    rope_type: RopeType
    factor: Annotated[Positive, Field(ge=1)]
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    attention_factor: Positive | None = None


# Beside the factor: the keys that each type needs, and those that it may have.
ROPE_KEYS = {
    "linear": ((), ()),
    "llama3": (("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("original_max_position_embeddings",), ("beta_fast", "beta_slow", "attention_factor")),
}


class DecoderSettings(Settings):
    architecture: Architecture = "llama"
    """llama, qwen2 (with biases on queries, keys and values) or mistral (with a window)."""
    num_layers: Count = 2
    """Decoder layers."""
    hidden_size: Count = 128
    """The model's width."""
    num_heads: Count = 4
    """Query heads."""
    num_kv_heads: Count | None = None
    """Heads of keys and values, which must divide num_heads; null is as many."""
    head_size: Count | None = None
    """The width of a head; null is hidden_size / num_heads."""
    ff_size: Count | None = None
    """The feed-forward width; null is 3 x hidden_size."""
    vocab_size: Annotated[Count, Field(ge=16)] | None = None
    """Rows of the word table; null is the size of tokenizer_file, or 2048 without one."""
    max_positions: Count = 8192
    """The longest sequence that the model is meant for."""
    tie_embeddings: bool = True
    """The head reads the word table, and has no matrix of its own."""
    pad_token_id: int | None = None
    """As in Transformers, looking this id up does not train its row of the word table."""
    rope_theta: Positive = 10000.0
    """The base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Such as {rope_type: linear, factor: 2}; the types are linear, llama3 and yarn."""
    sliding_window: Count | None = None
    """mistral: a token sees this many, itself included."""
    attention_bias: bool = False
    """llama: biases on attention's four matrices."""
    mlp_bias: bool = False
    """llama: biases on the feed-forward matrices."""
    norm_eps: Positive = 1e-5
    """Added to the mean square."""
    init_std: Positive = 0.02
    """Of the normal that matrices start from."""

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden_size // self.num_heads

    @property
    def ff_width(self) -> int:
        return self.ff_size or 3 * self.hidden_size

    def problems(self) -> Iterator[str]:
        def problem(name: str, reason: str, *others: str) -> str:
            related = (f"task.model.{each}" for each in others)
            return invalid(f"task.model.{name}", getattr(self, name), reason, *related)

        if self.num_heads % self.kv_heads:
            reason = f"does not divide task.model.num_heads={self.num_heads}; use a divisor"
            yield problem("num_kv_heads", reason, "num_heads")
        if self.head_width % 2 or not self.head_width:
            reason = f"rotary positions need heads of even width, not {self.head_width}; set it"
            yield problem("head_size", reason, "num_heads", "hidden_size")
        for owner, names in OWN_KEYS.items():
            for name in (x for x in names if getattr(self, x) and self.architecture != owner):
                yield problem(name, f"needs task.model.architecture={owner}", "architecture")
        if scaling := self.rope_scaling:
            needed, optional = ROPE_KEYS[scaling.rope_type]
            given = scaling.model_dump(exclude_none=True).keys() - {"rope_type", "factor"}
            for name in sorted({*needed} - given | given - {*needed, *optional}):
                way_out = "give it" if name in needed else "leave it out"
                key = f"task.model.rope_scaling.{name}"
                yield Problem(f"{key}: for rope_type={scaling.rope_type}, {way_out}", key)


# Ours, by Transformers' names.
KEYS = {
    "model_type": "architecture",
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "head_dim": "head_size",
    "intermediate_size": "ff_size",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_positions",
    "tie_word_embeddings": "tie_embeddings",
    "pad_token_id": "pad_token_id",
    "rms_norm_eps": "norm_eps",
    "initializer_range": "init_std",
    "rope_theta": "rope_theta",
}
# What Transformers assumes where a config is silent.
ASSUMED = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
ASSUMED_BY_TYPE = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
}
# Fields that change the model, each with the values that are implemented.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": get_args(Architecture),
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "use_mrope": (False,),
    "quantization_config": (),
    "auto_map": (),
}


def from_transformers(file: Path) -> Values:
    """The keys of `task.model` that a config.json decides. Refuses what is not implemented."""
    config = read_json_object(file)
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    config |= {x: rope.pop(x) for x in ("rope_theta", "partial_rotary_factor") if x in rope}
    kind = config.get("model_type")
    config = ASSUMED | ASSUMED_BY_TYPE.get(str(kind), {}) | config | {"model_type": kind or "none"}
    rope_type = rope.pop("rope_type", rope.get("type", "default"))
    rope.pop("type", None)
    refuse(
        Problem(
            f"task.init_from: {file} has {each}, which is not implemented; {way_out}",
            "task.init_from",
        )
        for each, way_out in _unimplemented(config, rope_type, rope)
    )
    values = {ours: config.get(theirs) for theirs, ours in KEYS.items()}
    if rope_type == "yarn":
        rope.setdefault("original_max_position_embeddings", values["max_positions"])
    # Dynamic scaling changes nothing up to max_positions, and no sequence here is longer.
    if rope_type in ROPE_KEYS:
        known = (x for each in (["factor"], *ROPE_KEYS[rope_type]) for x in each)
        values["rope_scaling"] = {"rope_type": rope_type} | {x: rope[x] for x in known if x in rope}
    values |= {name: config.get(name) for name in OWN_KEYS.get(str(kind), ())}
    return {f"model.{name}": value for name, value in values.items() if value is not None}


def _unimplemented(config: Values, rope_type: Any, rope: Values) -> Iterator[tuple[str, str]]:
    for name, values in IMPLEMENTED.items():
        if config.get(name) is not None and config[name] not in values:
            allowed = f"with {' or '.join(map(format_value, values))}" if values else "without it"
            yield f"{name}={format_value(config[name])[:60]}", f"use a model {allowed}"
            if name == "model_type":
                return
    for name in config.get("architectures") or ():
        if not str(name).endswith(("ForCausalLM", "Model")):
            yield f"the architecture {name}", "use a causal language model"
    if {*(config.get("layer_types") or ())} - {"full_attention"}:
        yield "layer_types with windows", "use a model whose layers are all alike"
    if rope_type not in (*ROPE_KEYS, "default", "dynamic"):
        yield f"rope_type={rope_type}", f"use a model with {', '.join(ROPE_KEYS)} or none"
    elif rope_type in ROPE_KEYS:
        harmless = {"finetuned", *RopeScaling.model_fields}
        for name in (x for x in rope.keys() - harmless if (x, rope[x]) != ("truncate", True)):
            yield f"rope_scaling.{name}", "use a model without it"


def to_transformers(sizes: DecoderSettings, vocab_size: int) -> dict[str, Any]:
    values = sizes.model_dump() | {
        "num_kv_heads": sizes.kv_heads,
        "head_size": sizes.head_width,
        "ff_size": sizes.ff_width,
        "vocab_size": vocab_size,
    }
    return {
        "architectures": [f"{sizes.architecture.title()}ForCausalLM"],
        **{theirs: values[ours] for theirs, ours in KEYS.items()},
        **{name: values[name] for name in OWN_KEYS.get(sizes.architecture, ())},
        "rope_scaling": sizes.rope_scaling and sizes.rope_scaling.model_dump(exclude_none=True),
        "hidden_act": "silu",
    }
