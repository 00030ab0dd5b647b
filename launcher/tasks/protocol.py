"""What the launcher asks of a task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from launcher.tasks.dropout import Dropout

# One example: a dict of arrays and numbers, of the same shapes every time. It may be nested.
Example = dict[str, Any]

# Weights on the host, by name.
Tensors = dict[str, np.ndarray]
# A named scope such as phase+2 puts its work that many phases after the first of its part.
PHASE_SCOPE = "phase+"


class Examples(Protocol):
    """A split's examples: a list, or anything else with a length and random access.

    Training examples that differ between epochs have a `for_epoch(epoch)` too, which gives as many.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Workspace(Protocol):
    """Where a task prepares its data."""

    def cached(
        self, name: str, files: Sequence[str | Path], settings: Any, build: Callable[[Path], None]
    ) -> Path:
        """The folder that `build` fills, once for each content of the files and of `settings`.

        It is filled again when the user's code behind `build` changes. Other workers wait
        meanwhile. `settings` is anything that JSON can hold.
        """

    def keep(self, file: str | Path, name: str) -> None:
        """Store a copy of a file, such as a vocabulary, in the run's folder."""

    def recall(self, name: str) -> Path | None:
        """In a validation, the file that the training has kept under this name."""

    def note(self, text: str) -> None:
        """Say something about the data in the run's log and summary, such as what was cut."""


@dataclass(frozen=True)
class Results:
    """The argument of `score`: each held-out example with its decoded prediction, once."""

    rows: Iterator[tuple[Example, Any]]
    folder: Path  # files written here appear in the run's folder
    is_rehearsal: bool = False  # a dry run, with blank predictions and files that are dropped

    def __iter__(self) -> Iterator[tuple[Example, Any]]:
        return self.rows


@dataclass(frozen=True)
class Slices:
    """How many slices, each with a phase of its own, a backend wants of the model's pieces."""

    table: int
    attention: int
    feed_forward: int
    split_layers: bool  # attention and feed-forward are in different phases


class Task:
    """Data, a model and its losses. Subclass it, and name the class in a YAML file's `_target_`.

    The model sees one example, with no batch axis; the launcher batches them. So nothing can
    depend on which examples share a device, and the layout never changes the answer.

    A task whose YAML has `parts` runs layer by layer. In place of `predict` it has a method for
    each part, and one called `layer`, all of the form `(params, carry, example, dropout) -> carry`.
    """

    def prepare(self, workspace: Workspace) -> None:
        """Get the data ready. This is called first, unless the data is generated."""

    def prepare_generated(self, workspace: Workspace) -> None:
        """In place of `prepare` when the data is generated, for a task that still keeps files."""

    def examples(self, split: str) -> Examples | None:
        """The examples of "train", or those of "eval" (None if there are none)."""
        raise NotImplementedError(f"{type(self).__name__} has no examples()")

    def augment(self, example: Any, rng: np.random.Generator) -> Example:
        """Add what is random, such as masking, on the host. Evaluation draws the same each time.

        The example is a copy, and may be changed in place.
        """
        return example

    def generate(self, rng: np.random.Generator) -> Example:
        """A random example of the true shapes, for `task.data=generated` and `synthetic`."""
        raise NotImplementedError(f"{type(self).__name__} has no generate(); use task.data=files")

    def lookup(self, sparse: Mapping[str, Any]) -> Example:
        """Dense fields in place of an example's SciPy sparse ones, which never leave the host."""
        raise NotImplementedError(f"{type(self).__name__} has no lookup()")

    def collate(self, examples: Sequence[Example], shards: int) -> Example | list[Example]:
        """Stack the examples that this host builds for one micro step, in order.

        A list of `shards` equal batches counts as already sharded, one for each device that is fed.
        """
        raise NotImplementedError(f"{type(self).__name__} has no collate()")

    def init(self, key: jax.Array) -> Any:
        """The initial parameters: any pytree."""
        raise NotImplementedError(f"{type(self).__name__} has no init()")

    def import_weights(self, tensors: Tensors) -> Tensors:
        """The tensors of `task.init_from`, under this task's names. It precedes `prepare`."""
        return tensors

    def predict(self, params: Any, example: Example, dropout: Dropout) -> Any:
        """The model's output: any pytree of arrays."""
        raise NotImplementedError(f"{type(self).__name__} has no predict()")

    def sliced_methods(self, slices: Slices) -> Mapping[str, Callable[..., Any]]:
        """Sliced forms of the parts' methods, by name, for what the settings call `sliceable`."""
        return {}

    def losses(self, prediction: Any, example: Example) -> Mapping[str, jax.Array]:
        """Each named loss, summed within the example. Training minimises their total."""
        raise NotImplementedError(f"{type(self).__name__} has no losses()")

    def counts(self, example: Example) -> Mapping[str, float]:
        """How many terms each loss sums, such as tokens; 1 if left out. This runs on the host."""
        return {}

    def decode(self, prediction: Any, example: Example) -> Any:
        """Cut a prediction down, on the device, to what `score` needs."""
        return prediction

    def score(self, results: Results) -> Mapping[str, float]:
        """Metrics from every held-out example and its decoded prediction, in order, on the host."""
        return {}


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)
