"""JAX's cache of compiled programs, in which a damaged entry is noticed and replaced.

Left to itself, JAX stores no checksum, and never writes over an entry that it cannot read. It has
no public setting for either.
"""

import logging
from pathlib import Path
from typing import Any

import jax
import zstandard
from jax._src import compilation_cache

from launcher.experiment.cache_folder import note_use
from launcher.wording import first_line

logger = logging.getLogger(__name__)

_read_entry = compilation_cache.get_executable_and_time


def use_compile_cache(folder: Path) -> None:
    note_use(folder.parent)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    vars(compilation_cache).update(
        compress_executable=_compress_with_checksum, get_executable_and_time=_read_or_remove
    )


def _compress_with_checksum(executable: bytes) -> bytes:
    return zstandard.ZstdCompressor(write_checksum=True).compress(executable)


def _read_or_remove(cache_key: str, *arguments: Any, **options: Any) -> Any:
    """A damaged entry counts as a miss, after which JAX compiles the program and stores it."""
    entry = Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache")
    note_use(entry.parents[1], entry)
    try:
        return _read_entry(cache_key, *arguments, **options)
    except Exception as error:  # the decompressor and each backend have their own kinds
        logger.info("replacing the damaged %s: %s", entry, first_line(error))
        entry.unlink(missing_ok=True)
        return None, None
