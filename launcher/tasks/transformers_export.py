"""What a built-in task has if `launcher export --format hf` can write it."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class ExportsToTransformers(Protocol):
    """Its `export_weights` gives Transformers' names, and takes one layer at a time too."""

    def transformers_config(self, run: Path) -> dict[str, Any]:
        """The content of config.json. Raises an `InputError` for a model with no class there."""

    def tokenizer_files(self, run: Path) -> dict[str, bytes]:
        """The tokenizer's files by name, from what the run has kept. Generated data has none."""
