"""Refusing float fields that would be ruined in float32, or in the run's precision.

Rounding is judged once, before the run, on examples from all over the data. One batch cannot tell
a ruined field from values that happen to lie close together.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from launcher.errors import refuse
from launcher.trainer.data.batcher import Batcher
from launcher.trainer.data.splits import SAMPLED_EXAMPLES, GeneratedSplit, Split
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import is_float, path_name

MAX_SAMPLED_BYTES = 2**24
# A field is ruined if rounding moves its values by this share of their standard deviation.
# The share is smaller where whole units are lost, as they are of years or identifiers.
MAX_RELATIVE_ERROR, MAX_RELATIVE_ERROR_OF_UNITS = 0.25, 0.1
# Values that differ by fewer steps of their own type than this are one value, computed noisily.
NOISE_STEPS = 1000
# Each position on a short last axis may be a feature of its own. It is judged alone only if it is
# large, since a position that hardly varies is ordinary: a saturated cosine, an image's margin.
MAX_FEATURES, MIN_FEATURE_VALUES, MIN_FEATURE_OFFSET = 256, 8, 256.0
# From 1989 to 2039. Their differences matter however wide their range, and float32 has only 128 s.
UNIX_SECONDS = 6e8, 2.2e9
TIME_UNITS = 1, 1e3, 1e6, 1e9


def refuse_ruined_fields(split: Split, batcher: Batcher, model: Model) -> None:
    fields = _by_name(batcher.example.fields)
    floats = [name for name, array in fields.items() if is_float(array)]
    if not floats:
        return
    count = max(MAX_SAMPLED_BYTES // sum(fields[name].nbytes or 1 for name in floats), 2)
    count = min(count, SAMPLED_EXAMPLES, len(split))
    indices = split.sample(count)
    types = {name: [jnp.dtype(fields[name].dtype), model.dtype] for name in floats}
    # The examples as they are stored are cheaper to look at, and nearly always settle it.
    if (stored := _stored_fields(split, indices, floats)) and not _problems(stored, types):
        return
    try:
        batches = [*map(_by_name, batcher.unnarrowed(split, indices))]
        sample = {name: np.concatenate([each[name] for each in batches]) for name in floats}
    except Exception:
        return  # the run reports a bad example when it gets there, with more to go by
    if _problems(sample, types):
        inputs = _inputs_of(model, batcher.example)
        # Only the model's inputs are cast to its precision; the losses get float32.
        refuse(_problems(sample, {x: types[x] if x in inputs else types[x][:1] for x in floats}))


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, lambda value: not isinstance(value, dict))
    return {path_name(path): value for path, value in leaves}


def _stored_fields(split: Split, indices: list[int], names: list[str]) -> dict[str, np.ndarray]:
    """The fields as the task stores them, or none if only `augment` or `collate` make them."""
    with suppress(Exception):
        if not isinstance(split, GeneratedSplit):
            examples = [_by_name(split.examples[index]) for index in indices]
            sample = {name: np.array([each[name] for each in examples]) for name in names}
            return sample if all(map(is_float, sample.values())) else {}
    return {}


def _inputs_of(model: Model, example: Batch) -> set[str]:
    """The fields that the prediction depends on."""
    rows = model.program.layout.batch.group or 1
    batch = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (rows, *leaf.shape)), example)

    def predict(fields: Any, weights: Any) -> Any:
        return model.predict(weights, batch._replace(fields=fields))

    jaxpr = jax.make_jaxpr(predict)(batch.fields, model.parameters.shapes).jaxpr
    _, is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return {name for name, used in zip(_by_name(batch.fields), is_used, strict=False) if used}


def _problems(sample: Mapping[str, np.ndarray], types: Mapping[str, list[Any]]) -> list[str]:
    problems = []
    for name, array in sample.items():
        found = ((dtype, each) for dtype in types[name] for each in damage(array, dtype))
        if first := next(found, None):
            wider = "" if first[0] == types[name][0] else " use precision=float32,"
            problems.append(
                f"task: the field {name} {first[1]}; subtract an offset or scale it in the task,"
                f"{wider} or keep it on the host with task.passthrough=[{name}]"
            )
    return problems


def damage(array: np.ndarray, dtype: Any) -> Iterator[str]:
    """What a cast would do to a field of several examples, if it is more than rounding."""
    if array.dtype == dtype or not is_float(array):
        return
    with np.errstate(over="ignore"):
        exact, rounded = array.astype(np.float64), array.astype(dtype).astype(np.float64)
    is_finite = np.isfinite(exact)
    if (is_lost := is_finite & np.isinf(rounded)).any():
        yield f"holds {exact[is_lost][0]:g}, which is infinite in {dtype}"
        return
    noise = NOISE_STEPS * float(jnp.finfo(array.dtype).eps)
    has_features = array.ndim > 1 and 1 < array.shape[-1] <= MAX_FEATURES
    parts: list[Any] = [..., *((..., n) for n in range(array.shape[-1] if has_features else 0))]
    for part in parts:
        values, narrow = exact[part][is_finite[part]], rounded[part][is_finite[part]]
        if (values == narrow).all():
            continue
        is_judged = part is ... or (
            values.size >= MIN_FEATURE_VALUES and np.abs(values).min() >= MIN_FEATURE_OFFSET
        )
        is_time = is_judged and _are_unix_times(values)
        if is_time or (is_judged and _is_blurred(values, narrow, noise)):
            worst = np.argmax(np.abs(values - narrow))
            what = "what look like Unix times, too fine" if is_time else "values too close"
            yield (
                f"holds {what} for {dtype}, in which {values[worst]:.15g} becomes "
                f"{narrow[worst]:.15g}"
            )


def _are_unix_times(values: np.ndarray) -> bool:
    times = values[(values != 0) & (values != -1)]  # the usual padding
    if times.size == 0 or times.min() == times.max():
        return False
    low, high = UNIX_SECONDS
    return any(low * unit <= times.min() and times.max() <= high * unit for unit in TIME_UNITS)


def _is_blurred(values: np.ndarray, narrow: np.ndarray, noise: float) -> bool:
    scale = np.abs(values).max()
    spread, error = np.std(values / scale), np.std((values - narrow) / scale)
    limit = MAX_RELATIVE_ERROR_OF_UNITS if error * scale >= 1 else MAX_RELATIVE_ERROR
    return bool(spread > noise and error > limit * spread)
