"""Skipping the padding of BERT's sequences, within one program of fixed shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from launcher.trainer.runners.protocol import Batch

BY_POSITION = ("tokens", "segments", "word_vectors", "position_vectors")


def over_buckets(
    add_pass: Callable[[Any, Batch], Any], total: Any, batch: Batch, buckets: Sequence[int]
) -> Any:
    """Regroup the rows so that those of like length share a pass, and cut each pass to its bucket.

    A row's counts and dropout key travel with it, so the sum is that of the passes as they came.
    """
    lengths = batch.fields["length"]
    order = jnp.argsort(lengths.ravel()).reshape(lengths.shape)
    batch = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[order], batch)
    longest, full = batch.fields["length"][:, -1], batch.fields["segments"].shape[2]
    start = jnp.zeros((), jnp.int32)
    for size in (*buckets, full):
        fields = {
            name: x[:, :, :size] if name in BY_POSITION else x for name, x in batch.fields.items()
        }

        def one_pass(index: Any, total: Any, fields: Any = fields) -> Any:
            cut = batch._replace(fields=fields)
            return add_pass(total, jax.tree.map(lambda leaf: leaf[index], cut))

        stop = jnp.sum(longest <= size)
        total, start = jax.lax.fori_loop(start, stop, one_pass, total), stop
    return total
