"""Word and position tables that stay on the host, and are not trained."""

import zlib
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from launcher.errors import InputError
from launcher.tasks.bert.model import position_table
from launcher.tasks.bert.names import POSITIONS, WORDS
from launcher.tasks.bert.settings import BertModelSettings
from launcher.tasks.layers import truncated_normal
from launcher.tasks.protocol import Example, Workspace
from launcher.trainer.checkpoints.weight_files import Tensors

FILE_NAME = "host_embedding.safetensors"


class HostEmbedding:
    def __init__(self, kind: str, sizes: BertModelSettings, vocab_size: int) -> None:
        self._kind = kind
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            words, positions = jax.random.split(jax.random.key(0))
            tables = {
                WORDS: truncated_normal(words, (vocab_size, sizes.hidden_size), sizes.init_std)
            }
            if kind != "words":
                tables[POSITIONS] = position_table(positions, sizes)
        self._tables = {name: np.asarray(table) for name, table in tables.items()}

    @property
    def has_positions(self) -> bool:
        return POSITIONS in self._tables

    def take_from(self, tensors: Tensors) -> dict[str, bool]:
        """Returns whether each table was there."""
        found = sorted(tensors.keys() & self._tables.keys())
        for name in found:
            if (shape := tensors[name].shape) != (needed := self._tables[name].shape):
                raise InputError(
                    f"task.init_from: its {name} has shape {list(shape)}, and the model needs "
                    f"{list(needed)}; give task.model the checkpoint's sizes"
                )
            self._tables[name] = np.ascontiguousarray(tensors.pop(name), np.float32)
        return {name: name in found for name in self._tables}

    def keep(self, workspace: Workspace) -> None:
        """They are in no checkpoint, and a run that starts from this one needs them."""

        def write(folder: Path) -> None:
            safetensors.numpy.save_file(self._tables, folder / FILE_NAME)

        # By way of the cache, so that a resume notices if they are no longer the same.
        checksums = {name: zlib.crc32(table.data) for name, table in self._tables.items()}
        workspace.keep(workspace.cached("host_tables", [], checksums, write) / FILE_NAME, FILE_NAME)

    def vectors(self, tokens: np.ndarray) -> Example:
        words = self._tables[WORDS][tokens]
        if not self.has_positions:
            return {"word_vectors": words}
        positions = self._tables[POSITIONS][: len(tokens)]
        if self._kind == "merged":
            return {"word_vectors": words + positions}
        return {"word_vectors": words, "position_vectors": positions}
