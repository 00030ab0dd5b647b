"""The things that can be tuned. MITuna calls them configs."""

from collections.abc import Mapping
from typing import Any

from launcher.tuning.problems.batch_norm import BatchNorm
from launcher.tuning.problems.convolution import Convolution
from launcher.tuning.problems.training import Training

Problem = Training | Convolution | BatchNorm
KINDS: dict[str, type[Problem]] = {each.kind: each for each in (Training, Convolution, BatchNorm)}


def stored_problem(kind: str, fields: Mapping[str, Any]) -> Problem:
    return KINDS[kind].from_fields(fields)
