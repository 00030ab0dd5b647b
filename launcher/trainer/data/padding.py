"""Cutting the padding off a task's examples, and finding out how much of it there is."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.config.task import Padding
from launcher.config.values import leaves, map_leaves
from launcher.errors import nearest
from launcher.tasks.protocol import Example
from launcher.trainer.data.batcher import Batcher
from launcher.trainer.data.splits import Split
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.protocol import Batch

SAMPLED_LENGTHS = 256
# A larger model is not run just to see whether it reads its padding.
MAX_TRIED_PARAMETERS = 200_000_000


def cut_to(fields: Example, padding: Padding, length: int | None, batch_axes: int = 0) -> Example:
    def cut(name: str, array: Any) -> Any:
        padded = [axis + batch_axes for axis in padding.axes.get(name, ())]
        return array[tuple(slice(length if n in padded else None) for n in range(array.ndim))]

    return map_leaves(cut, fields)


def full_length(fields: Example, padding: Padding) -> int:
    """Of one example's fields, in which `padding_problems` has found nothing wrong."""
    return max(x.shape[n] for name, x in leaves(fields) for n in padding.axes.get(name, ()))


def sampled_lengths(split: Split, batcher: Batcher, padding: Padding) -> list[int]:
    batches = batcher.unnarrowed(split, split.sample(min(len(split), SAMPLED_LENGTHS)))
    return np.concatenate([each[padding.length_field] for each in batches]).tolist()


def padding_problems(fields: Example, padding: Padding, buckets: tuple[int, ...]) -> Iterator[str]:
    """What is wrong with `task.skip_padding`, given one example's fields."""
    shapes = {name: array.shape for name, array in leaves(fields)}
    length = fields.get(padding.length_field)
    if length is None or length.shape or length.dtype.kind not in "iu":
        yield (
            f"task.skip_padding.length={padding.length_field}: should name a field with one whole "
            f"number; the fields are {', '.join(shapes)}"
        )
    for name, axes in padding.axes.items():
        if name not in shapes:
            advice = f"did you mean {nearest(name, shapes)}?"
            yield f"task.skip_padding.axes.{name}: an example has no such field; {advice}"
            return
        if not axes or max(axes) >= len(shapes[name]):
            yield f"task.skip_padding.axes.{name}: its shape {shapes[name]} has no such axis"
            return
    sizes = {shapes[name][axis] for name, axes in padding.axes.items() for axis in axes}
    if len(sizes) != 1:
        yield f"task.skip_padding.axes: have the sizes {sorted(sizes)}; name axes of one length"
    elif buckets and max(buckets) >= (size := sizes.pop()):
        yield f"execution_mode.length_buckets: should all be below the task's length of {size}"


def reads_padding(
    model: Model, split: Split, batcher: Batcher, padding: Padding, buckets: Sequence[int]
) -> bool:
    """Whether the losses of a typical padded example change when its padding is cut off.

    The shortest would not do: it may have no term in its loss.
    """
    if model.parameters.count > MAX_TRIED_PARAMETERS:
        return False
    indices = split.sample(min(len(split), SAMPLED_LENGTHS))
    lengths = sampled_lengths(split, batcher, padding)[: len(indices)]
    fitting = sorted({each for each in lengths if each <= max(buckets)}) or [min(lengths)]
    batch = batcher.alone(split, indices[lengths.index(fitting[len(fitting) // 2])])
    length = max(int(batch.fields[padding.length_field][0]), 1)

    def change_at(size: int) -> bool:
        def losses(key: jax.Array, batch: Batch) -> Any:
            weights = jax.tree.map(_shaken, model.parameters.init(key))
            short = batch._replace(fields=cut_to(batch.fields, padding, size, batch_axes=1))
            return [model.losses(model.predict(weights, each), each) for each in (batch, short)]

        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            whole, cut = jax.jit(losses)(jax.random.key(0), batch)
        return not all(np.allclose(whole[x], cut[x], 1e-4, 1e-5, equal_nan=True) for x in whole)

    try:
        return change_at(length)  # which also finds a model that reads just one place too far
    except Exception:  # a model that works in blocks need only take the lengths of the buckets
        return any(map(change_at, [size for size in buckets if size >= length][:1]))


def _shaken(array: Any) -> Any:
    """A head that starts at zero would hide what the model has read."""
    if array.dtype.kind != "f":
        return array
    return array + 0.02 * jnp.sin(jnp.arange(array.size, dtype=array.dtype)).reshape(array.shape)
