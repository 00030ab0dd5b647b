"""A flat dict of NumPy arrays as an Orbax checkpoint, written and read by one process alone."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore


class _AnyProcessHandler(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler writes only on JAX's process 0, and skips the arrays elsewhere.

    The run's leader need not be that process: a TPU slice numbers its hosts itself.
    """

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        async def write_all() -> None:
            await asyncio.gather(*map(_write_array, values, infos))

        return [ocp.future.CommitFutureAwaitingContractedSignals(write_all(), name="arrays")]


async def _write_array(array: np.ndarray, info: Any) -> None:
    await info.await_path_creation()
    spec = ocp.type_handlers.get_json_tspec_write(
        info,
        global_shape=array.shape,
        local_shape=array.shape,
        dtype=array.dtype,
        use_ocdbt=info.is_ocdbt_checkpoint,
        process_index=0,
    )
    store = await tensorstore.open(spec, create=True, open=True, context=info.ts_context)
    await store.write(array, can_reference_source_data_indefinitely=True)


def save(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    _checkpointer().save(folder, {name: np.asarray(array) for name, array in arrays.items()})


def restore(folder: Path, like: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return _checkpointer().restore(folder, like)


def _checkpointer() -> Any:
    me = ocp.multihost.process_index()
    alone = ocp.options.MultiprocessingOptions(
        me, active_processes={me}, barrier_sync_key_prefix="run"
    )
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _AnyProcessHandler()),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # Orbax warns without one
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
