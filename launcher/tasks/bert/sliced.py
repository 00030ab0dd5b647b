"""BERT's parts, cut into pieces that each get a phase of their own. They compute the same.

Shapes: S positions, M masked positions, H width, V vocabulary.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from launcher.errors import InputError
from launcher.tasks.bert.model import EncoderLayer, activate
from launcher.tasks.dropout import Dropout
from launcher.tasks.layers import Attention, Dense
from launcher.tasks.protocol import PHASE_SCOPE, Example, Slices

if TYPE_CHECKING:
    from launcher.tasks.bert.task import BertTask, Params


def sliced_methods(task: BertTask, slices: Slices) -> dict[str, Callable[..., Any]]:
    """Those that take the place of the task's own."""
    methods: dict[str, Callable[..., Any]] = {}
    if slices.table > 1:
        methods |= {"word_embedding": _word_embedding, "mlm_head": _mlm_head}
    if slices.attention > 1 or slices.split_layers:
        methods["layer"] = _layer
    return {name: functools.partial(method, task, slices) for name, method in methods.items()}


def _phase(offset: int) -> AbstractContextManager[Any]:
    return jax.named_scope(f"{PHASE_SCOPE}{offset}")


def _spans(size: int, count: int, key: str) -> list[slice]:
    if size % count:
        raise InputError(f"hardware.{key}={count}: does not divide the model's {size}; change it")
    return [slice(start, start + size // count) for start in range(0, size, size // count)]


def _word_embedding(
    task: BertTask, slices: Slices, params: Params, _: None, example: Example, dropout: Dropout
) -> Any:
    table, words_SH = params["word_embedding"]["table"], None
    for offset, rows in enumerate(_spans(len(table), slices.table, "embedding_slices")):
        with _phase(offset):
            own_S = example["tokens"] - rows.start
            is_own_S1 = ((own_S >= 0) & (own_S < rows.stop - rows.start))[:, None]
            piece = {"word_embedding": {"table": table[rows]}}
            found_SH = task.word_embedding(piece, None, example | {"tokens": own_S}, dropout)
            words_SH = jnp.where(is_own_S1, found_SH, 0 if words_SH is None else words_SH)
    return words_SH


def _mlm_head(
    task: BertTask, slices: Slices, params: Params, heads: Any, example: Example, dropout: Dropout
) -> Any:
    table, logits = params["word_embedding"]["table"], []
    for offset, rows in enumerate(_spans(len(table), slices.table, "embedding_slices")):
        with _phase(offset):
            logits.append(heads["mlm"] @ table[rows].T)
    with _phase(slices.table - 1):
        logits_MV = jnp.concatenate(logits, axis=-1)
        head = params["mlm_head"]
        return heads | {"mlm": logits_MV + head["bias"] if head else logits_MV}


def _layer(
    task: BertTask,
    slices: Slices,
    layer: EncoderLayer,
    x_SH: jax.Array,
    example: Example,
    dropout: Dropout,
) -> jax.Array:
    def attend(columns: slice) -> jax.Array:
        return _some_heads(layer.attention, columns)(x_SH, task.is_token(example), dropout)[0]

    def feed(columns: slice) -> jax.Array:
        wide = _some_outputs(layer.ff_in, [columns])(x_SH)
        return activate(wide, layer.sizes) @ layer.ff_out.kernel[columns]

    heads = _spans(x_SH.shape[-1], slices.attention, "attention_slices")
    units = _spans(len(layer.ff_out.kernel), slices.feed_forward, "feed_forward_slices")
    phase = 0
    for run, spans, bias, norm in (
        (attend, heads, layer.attention.output.bias, layer.attention_norm),
        (feed, units, layer.ff_out.bias, layer.ff_norm),
    ):
        pieces = []
        for span in spans:
            with _phase(phase):
                pieces.append(run(span))
            phase += len(spans) > 1  # several pieces are added up in a phase of their own
        with _phase(phase):
            total_SH = functools.reduce(operator.add, pieces if bias is None else [*pieces, bias])
            x_SH = norm(x_SH + dropout(total_SH, layer.sizes.dropout))
        phase += 1
    return x_SH


def _some_outputs(dense: Dense, spans: list[slice]) -> Dense:
    return jax.tree.map(lambda x: jnp.concatenate([x[..., span] for span in spans], -1), dense)


def _some_heads(whole: Attention, columns: slice) -> Attention:
    width = len(whole.output.kernel)
    if (heads := whole.num_heads * (columns.stop - columns.start) // width) == whole.num_heads:
        return replace(whole, output=Dense(whole.output.kernel, None))
    thirds = [slice(columns.start + n * width, columns.stop + n * width) for n in range(3)]
    qkv, output = _some_outputs(whole.qkv, thirds), Dense(whole.output.kernel[columns], None)
    return Attention(qkv, output, heads, whole.dropout_rate)
