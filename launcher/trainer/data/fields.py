"""Which of an example's fields go to the device, and in what form."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from launcher.config.values import leaves
from launcher.errors import InputError, nearest
from launcher.tasks.protocol import BaseTask, Example, overrides


class Routed(NamedTuple):
    fed: Example
    on_host: Example  # what `counts` and `score` see: the fed fields, and those kept back


def route(task: BaseTask, example: Example, passthrough: Collection[str]) -> Routed:
    if not isinstance(example, dict):
        raise InputError(f"task: an example should be a dict, not a {type(example).__name__}")
    sparse: dict[str, Any] = {}
    fed, on_host = _split(example, "", passthrough, sparse)
    if sparse:
        if not overrides(task, "lookup"):
            raise InputError(
                f"task: the field {next(iter(sparse))} is sparse, and a device takes only dense "
                "arrays; give the task a lookup(), or list the field in task.passthrough"
            )
        fed |= task.lookup(sparse)
    return Routed(fed, on_host)


def unknown_fields(example: Example, passthrough: Collection[str]) -> Iterator[str]:
    names = [name for name, _ in leaves(example)] if isinstance(example, dict) else []
    for name in passthrough:
        if names and name not in names:
            advice = f"did you mean {nearest(name, names)}?"
            yield f"task.passthrough={name}: an example has no such field; {advice}"


def _split(
    fields: Example, prefix: str, passthrough: Collection[str], sparse: dict[str, Any]
) -> tuple[Example, Example]:
    fed, on_host = {}, {}
    for name, value in fields.items():
        path = f"{prefix}{name}"
        if isinstance(value, dict):
            inner, on_host[name] = _split(value, f"{path}.", passthrough, sparse)
            if inner:
                fed[name] = inner
        elif not path.endswith("bucket_keys"):  # which only serve to group examples by length
            on_host[name] = value
            if path in passthrough:
                continue
            if hasattr(value, "tocoo"):
                sparse[path] = value
            else:
                fed[name] = value
    return fed, on_host


def stack(examples: Sequence[Example], prefix: str = "") -> Example:
    stacked: Example = {}
    for example in examples:
        if not isinstance(example, dict) or example.keys() != examples[0].keys():
            raise InputError(
                f"task: one example has the fields {list(examples[0])} and another has "
                f"{list(example) if isinstance(example, dict) else example}; give all the same"
            )
    for name, first in examples[0].items():
        values = [example[name] for example in examples]
        if isinstance(first, dict):
            stacked[name] = stack(values, f"{prefix}{name}.")
            continue
        try:
            stacked[name] = np.array(values)
        except ValueError:
            shapes = sorted({np.shape(value) for value in values})
            raise _changing_shape(f"{prefix}{name}", shapes[0], shapes[-1]) from None
    return stacked


def conform(batch: Example, rows: int, like: Example | None, prefix: str = "") -> Example:
    """Check stacked fields against one example's, if there is one yet, and narrow to 32 bits."""
    if not isinstance(batch, dict) or (like is not None and batch.keys() != like.keys()):
        found = list(batch) if isinstance(batch, dict) else f"a {type(batch).__name__}"
        raise InputError(
            f"task: a batch has {found} in place of the fields {list(like or ())}; give every "
            "batch the same ones, or list the others in task.passthrough"
        )
    return {
        name: conform(value, rows, like and like[name], f"{prefix}{name}.")
        if isinstance(value, dict)
        else _conform_field(f"{prefix}{name}", np.asarray(value), rows, like and like[name])
        for name, value in batch.items()
    }


def _conform_field(name: str, array: np.ndarray, rows: int, like: Any) -> np.ndarray:
    if array.dtype.kind in "OSU":
        raise InputError(
            f"task: the field {name} is not numeric, so it cannot go to a device; keep it on the "
            f"host with task.passthrough=[{name}]"
        )
    if array.shape[:1] != (rows,):
        found = f"{len(array)} rows" if array.ndim else "no batch axis"
        raise InputError(f"task: collate() gave the field {name} {found}; it should have {rows}")
    if like is not None and array.shape[1:] != like.shape:
        raise _changing_shape(name, like.shape, array.shape[1:])

    dtype = jax.dtypes.canonicalize_dtype(array.dtype) if like is None else like.dtype
    try:
        with np.errstate(over="raise"):
            narrow = array.astype(dtype, copy=False)
    except FloatingPointError:
        largest = max(array[np.isfinite(array)], key=abs)
        raise InputError(
            f"task: the field {name} holds {largest:g}, which is infinite in {dtype}; scale it in "
            f"the task, or keep it on the host with task.passthrough=[{name}]"
        ) from None
    if narrow is not array and dtype.kind in "biu" and (is_lost := narrow != array).any():
        raise InputError(
            f"task: the field {name} holds {array[is_lost][0]}, which {dtype} cannot; give it one "
            f"type in all examples, or keep it on the host with task.passthrough=[{name}]"
        )
    return narrow


def _changing_shape(name: str, one: tuple[int, ...], other: tuple[int, ...]) -> InputError:
    return InputError(
        f"task: the field {name} has shape {one} in one example and {other} in another; pad it "
        "to one shape"
    )
