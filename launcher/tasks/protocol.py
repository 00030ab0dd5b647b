"""What the launcher asks of a task."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    Those that are read a block at a time, such as Parquet's row groups, list their `block_sizes`.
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
        """In a validation or `launcher.load`, the file that the training kept under this name."""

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


@dataclass(frozen=True)
class Context:
    """What `BatchTask.predict` is told beside its batch."""

    training: bool
    step: jax.Array  # the number of steps done so far
    mask: jax.Array  # by example: false for those that only fill up the last held-out group
    key: Callable[[], jax.Array]  # a new random key at each call, the same in every layout


@dataclass(frozen=True)
class EvaluationContext:
    """What `evaluate` is told beside the weights."""

    step: int  # the number of steps done so far
    folder: Path  # files written here appear in the run's folder
    key: Callable[[], jax.Array]  # a new random key at each call, the same in every evaluation


class BaseTask:
    """What `Task` and `BatchTask` share: all but how the model is called."""

    # Whether `evaluate` is called on every host, with weights that are still sharded.
    evaluates_on_every_host = False

    @property
    def imports_by_name(self) -> bool:
        """Whether `import_weights` leaves tensors alone that have the task's own names."""
        return not overrides(self, "import_weights")

    def prepare(self, workspace: Workspace) -> None:
        """Get the data ready. This is called first, unless the data is generated."""

    def prepare_generated(self, workspace: Workspace) -> None:
        """In place of `prepare` when the data is generated, for a task that still keeps files."""

    def examples(self, split: str) -> Examples | None:
        """The examples of "train", or those of "eval" (None if there are none)."""
        return None

    def stream(self, split: str, shard: int, shards: int) -> Iterable[Any] | None:
        """In place of `examples`: one shard of a split, in the same order at every call.

        With a further argument `seed`, it is given the run's. "eval" is one shard, or None.
        """
        return None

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

    def export_weights(self, tensors: Tensors) -> Tensors:
        """The reverse of `import_weights`, for `launcher export --format safetensors`."""
        return tensors

    def axes(self) -> Mapping[str, Sequence[str | None]]:
        """Names for the axes of the parameters that match each pattern, as in ("embed", "mlp").

        `execution_mode.tensor` splits those called heads, mlp, vocab or experts.
        """
        return {}

    def losses(self, prediction: Any, example: Example) -> Mapping[str, jax.Array]:
        """Each named loss, as one number for each example. Training minimises their total."""
        raise NotImplementedError(f"{type(self).__name__} has no losses()")

    def metrics(self, prediction: Any, example: Example) -> Mapping[str, jax.Array]:
        """Like `losses`, for numbers that are logged and not minimised, such as accuracy."""
        return {}

    def counts(self, example: Example) -> Mapping[str, float]:
        """How many terms each loss or metric sums, such as tokens; 1 if left out.

        This runs on the host, and always sees one example.
        """
        return {}

    def decode(self, prediction: Any, example: Example) -> Any:
        """Cut a prediction down, on the device, to what `score` needs."""
        return prediction

    def score(self, results: Results) -> Mapping[str, float]:
        """Metrics from every held-out example and its decoded prediction, in order, on the host."""
        return {}

    def evaluate(
        self, params: Any, state: Any, context: EvaluationContext
    ) -> Mapping[str, float] | None:
        """Metrics from the weights themselves, as by sampling. This runs on the first host."""
        return {}


class Task(BaseTask):
    """Data, a model and its losses. Subclass it, and name the class in a YAML file's `_target_`.

    The model sees one example, with no batch axis; the launcher batches them. So nothing can
    depend on which examples share a device, and the layout never changes the answer.

    A task whose YAML has `parts` runs layer by layer. In place of `predict` it has a method for
    each part, and one called `layer`, all of the form `(params, carry, example, dropout) -> carry`.

    A method that runs on the device gets the step's number if it has a further argument `step`.
    """

    def predict(self, params: Any, example: Example, dropout: Dropout) -> Any:
        """The model's output: any pytree of arrays."""
        raise NotImplementedError(f"{type(self).__name__} has no predict()")

    def sliced_methods(self, slices: Slices) -> Mapping[str, Callable[..., Any]]:
        """Sliced forms of the parts' methods, by name, for what the settings call `sliceable`."""
        return {}


class BatchTask(BaseTask):
    """A task whose model sees a batch, and may have state such as running statistics.

    The batch of `predict`, `losses`, `metrics` and `decode` is one group: `task.group_size`
    consecutive examples of the global batch, by default all of it. Every group starts from the
    step's state, and the new state is the mean of theirs. So the answer depends on the size of a
    group, and never on the layout.
    """

    def init_state(self, key: jax.Array) -> Any:
        """The state that no optimizer touches: any pytree. The key is that of `init`."""
        return None

    def predict(self, params: Any, state: Any, batch: Example, context: Context) -> tuple[Any, Any]:
        """The model's output and its new state. Evaluation drops the latter."""
        raise NotImplementedError(f"{type(self).__name__} has no predict()")


def overrides(task: BaseTask, method: str) -> bool:
    return getattr(type(task), method) is not getattr(BaseTask, method)


def has_further_argument(method: Callable[..., Any], name: str, usual: int) -> bool:
    """Whether a task's method asks for this argument, after its `usual` number of others."""
    further = list(inspect.signature(method).parameters.values())[usual:]
    return any(each.name == name and each.default is each.empty for each in further)
