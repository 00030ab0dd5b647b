"""The task's model as an IPU runs it."""

from collections.abc import Callable
from typing import Any, Self

import jax

from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import Slices
from launcher.trainer.onnx.fused import device_dropout
from launcher.trainer.runners.ipu.backend import ipu_of
from launcher.trainer.runners.model import Model


class DeviceDropout(Dropout):
    def _drop(self, x: jax.Array, rate: float) -> jax.Array:
        return device_dropout(x, rate)

    def fork(self, index: int | jax.Array) -> Self:
        return self


class IpuModel(Model):
    dropout_class = DeviceDropout

    def method(self, name: str) -> Callable[..., Any]:
        ipu = ipu_of(self.program)
        sizes = ipu.embedding_slices, ipu.attention_slices, ipu.feed_forward_slices
        sliced = self.task.sliced_methods(Slices(*sizes, ipu.split_layers))
        return sliced.get(name) or super().method(name)
