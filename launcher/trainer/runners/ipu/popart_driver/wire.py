"""Messages between two Pythons, whose NumPys cannot read each other's pickles.

A message is a line of JSON, and then the bytes of the arrays that it lists.
"""

from __future__ import annotations

import json
from io import BufferedIOBase
from typing import Any, Mapping

import numpy as np


def send(stream: BufferedIOBase, words: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    forms = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    stream.write(json.dumps([words, forms]).encode() + b"\n")
    for array in arrays.values():
        stream.write(array.tobytes())
    stream.flush()


def receive(stream: BufferedIOBase) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Raises `EOFError` if the other side has gone."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    words, forms = json.loads(line)
    arrays = {name: np.empty(shape, dtype) for name, (dtype, shape) in forms.items()}
    for array in arrays.values():
        if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise EOFError
    return words, arrays
