"""Measuring one solver of a convolution or a batch norm."""

import functools
import pickle
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import serialize_executable

from launcher.config.values import format_bytes
from launcher.errors import InputError
from launcher.tuning.measuring import batch_norms, convolutions
from launcher.tuning.measuring.timing import median_milliseconds
from launcher.tuning.problems import BatchNorm, Convolution
from launcher.tuning.trials import Outcome, Trial

# Of the error's L2 norm, over that of the reference.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2, "int8": 0}
SECONDS = 0.1
# The reference keeps a few copies of each tensor, in float64.
REFERENCE_BYTES = 24


def measure_kernel(trial: Trial, problem: Convolution | BatchNorm) -> Outcome:
    shapes, device = _shapes(problem), jax.local_devices()[0]
    if trial.program:
        code, takes, gives = pickle.loads(zlib.decompress(trial.program))
        compiled = serialize_executable.deserialize_and_load(code, takes, gives, None, [device])
    else:
        compiled = _compile(trial, problem, shapes)
    workspace = compiled.memory_analysis().temp_size_in_bytes
    on_host = REFERENCE_BYTES * sum(x.size for x in shapes) + workspace * (device.platform == "cpu")
    if on_host > psutil.virtual_memory().available:
        return Outcome("out_of_memory", f"it needs {format_bytes(on_host)}")
    if trial.until == "compiled":
        return Outcome("done")

    inputs, expected = _inputs_and_reference(problem)
    inputs = jax.device_put(inputs, device)
    for found, true in zip(compiled(*inputs), expected, strict=True):
        error = np.linalg.norm(np.asarray(found, np.float64) - true)
        if not error <= TOLERANCES[problem.precision] * max(float(np.linalg.norm(true)), 1):
            raise InputError(f"it is wrong, by {error / np.linalg.norm(true):.2g} of the norm")
    time = median_milliseconds(lambda: jax.block_until_ready(compiled(*inputs)), SECONDS)
    program = trial.program
    if problem.key and not program:
        program = zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)))
    note = "from the kernel database" if trial.program else None
    return Outcome("done", note, time, workspace, program=program)


def _family(problem: Convolution | BatchNorm) -> Any:
    return convolutions if isinstance(problem, Convolution) else batch_norms


def _shapes(problem: Convolution | BatchNorm) -> list[jax.ShapeDtypeStruct]:
    dtype = jnp.dtype(problem.precision)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in _family(problem).shapes(problem)]


def _compile(trial: Trial, problem: Convolution | BatchNorm, shapes: Any) -> Any:
    function = _family(problem).solver(problem, trial.solver, **trial.params)
    try:
        with jax.default_matmul_precision("float32" if problem.precision == "float32" else None):
            return jax.jit(function).lower(*shapes).compile()
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise InputError(f"it does not compile: {str(error).strip()[:300]}") from None


@functools.lru_cache(maxsize=1)
def _inputs_and_reference(problem: Convolution | BatchNorm) -> tuple[Any, Any]:
    rng, spread = np.random.default_rng(0), 8 if problem.precision == "int8" else 1
    inputs = [
        (spread * rng.standard_normal(each.shape, np.float32)).astype(each.dtype)
        for each in _shapes(problem)
    ]
    return inputs, _family(problem).reference(problem, *(x.astype(np.float64) for x in inputs))
