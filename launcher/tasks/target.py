"""What a model is being traced for, so that a built-in task can choose its kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P


class Target(NamedTuple):
    platform: str = "cpu"
    # Whether only the prediction is wanted, as for an export, and no loss.
    is_serving: bool = False
    # Where the compiler splits the model: the mesh, and its axes for examples and for tensors.
    mesh: Mesh | None = None
    rows_axis: str | None = None
    tensor_axis: str | None = None

    def by_heads(self, kernel: Callable[..., Any], has_heads: Sequence[bool]) -> Callable[..., Any]:
        """A kernel that the compiler cannot split, run on each device's share of the heads.

        Its result has the heads along its first axis, and so have the arguments that are marked.
        """
        if self.mesh is None:
            return kernel
        inputs = tuple(P(self.tensor_axis) if each else P() for each in has_heads)
        return jax.shard_map(
            kernel, mesh=self.mesh, in_specs=inputs, out_specs=P(self.tensor_axis), check_vma=False
        )


_current: ContextVar[Target | None] = ContextVar("target", default=None)


def current_target() -> Target:
    return _current.get() or Target()


@contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)
