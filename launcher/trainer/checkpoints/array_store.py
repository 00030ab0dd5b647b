"""A flat dict of arrays as an Orbax checkpoint, to which each process adds its own pieces.

The processes never wait for each other here, so a save can go on in the background. Orbax's own
handlers would need JAX's process 0 for that, which need not be the run's leader.
"""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import tensorstore

from launcher.trainer.checkpoints.pieces import Index, Pieces, index_of

# A piece is copied and compressed while it is being written, and that takes memory.
MAX_BYTES_IN_FLIGHT = 2**25


def own_folder(folder: Path, rank: int) -> Path:
    """Where a process's pieces lie. They can be read there before `finalize`."""
    return folder / f"ocdbt.process_{rank}"


def save(folder: Path, arrays: Mapping[str, Pieces], rank: int) -> None:
    import orbax.checkpoint as ocp  # late, so that the first step does not wait for it
    from etils import epath

    _handler(rank).save(epath.Path(folder), args=ocp.args.PyTreeSave(dict(arrays)))


def finalize(folder: Path) -> None:
    """Join all processes' pieces, so that plain Orbax reads whole arrays."""
    from etils import epath

    _handler(0).finalize(epath.Path(folder))


def readers(folder: Path) -> Callable[[str, Index], Any]:
    """A function that reads part of a named array."""
    context = tensorstore.Context()

    @functools.cache
    def opened(name: str) -> Any:
        base = {"driver": "file", "path": f"{folder.absolute()}/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
        return tensorstore.open(spec, read=True, context=context).result()

    return lambda name, index: opened(name)[index].read().result()


def _handler(rank: int) -> Any:
    import orbax.checkpoint as ocp

    class PiecesHandler(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            writing = _write(values, infos, rank)
            return [ocp.future.CommitFutureAwaitingContractedSignals(writing, name="arrays")]

    me = ocp.multihost.process_index()
    # Only the primary host writes the metadata.
    alone = ocp.options.MultiprocessingOptions(
        me + bool(rank), active_processes={me}, barrier_sync_key_prefix="run"
    )
    handlers = ocp.type_handlers.create_type_handler_registry(
        (Pieces, PiecesHandler()),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # Orbax warns without one
    )
    return ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=handlers
    )


async def _write(arrays: Sequence[Pieces], infos: Sequence[Any], rank: int) -> None:
    import orbax.checkpoint as ocp

    async def opened(array: Pieces, info: Any) -> Any:
        await info.await_path_creation()
        spec = ocp.type_handlers.get_json_tspec_write(
            info,
            global_shape=array.shape,
            local_shape=array.piece_shape,
            dtype=array.dtype,
            use_ocdbt=True,
            process_index=rank,
        )
        return await tensorstore.open(spec, create=True, open=True, context=info.ts_context)

    stores = await asyncio.gather(*map(opened, arrays, infos))
    writes, size = [], 0
    for array, store in zip(arrays, stores, strict=True):
        for start, piece in array.own.items():
            target = store[index_of(start, array.piece_shape)]
            writes.append(target.write(piece, can_reference_source_data_indefinitely=True))
            if (size := size + piece.nbytes) >= MAX_BYTES_IN_FLIGHT:
                await asyncio.gather(*writes)
                writes, size = [], 0
    await asyncio.gather(*writes)
