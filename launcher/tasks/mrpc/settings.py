"""The keys of `task=mrpc`."""

from typing import Annotated, Literal

from launcher.config.fields import Key
from launcher.config.task import Parts
from launcher.tasks.bert.settings import EMBEDDINGS, FineTuningSettings, SequenceLength


class MrpcSettings(FineTuningSettings):
    TARGET = "launcher.tasks.mrpc.Mrpc"

    parts: Parts = Parts.model_construct(before=EMBEDDINGS, after=("pair_head",), ties={})
    sequence_length: SequenceLength = 128
    pooler_activation: Annotated[Literal["tanh", "relu"], Key.OF_THE_WEIGHTS] = "tanh"


SETTINGS = MrpcSettings
