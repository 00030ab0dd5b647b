"""The keys of `task=mrpc`."""

from typing import Annotated, Literal

from launcher.config.fields import Key
from launcher.config.task import Parts
from launcher.tasks.bert.settings import EMBEDDINGS, FineTuningSettings, SequenceLength


class MrpcSettings(FineTuningSettings):
    TARGET = "launcher.tasks.mrpc.Mrpc"
    INHERITED_KEYS = (*FineTuningSettings.INHERITED_KEYS, "pooler_activation")

    parts: Parts = Parts.model_construct(before=EMBEDDINGS, after=("pair_head",), ties={})
    sequence_length: SequenceLength = 128
    """Tokens per pair, with [CLS] and both [SEP]; the longer sentence is cut first."""
    pooler_activation: Annotated[Literal["tanh", "relu"], Key.OF_THE_WEIGHTS] = "tanh"
    """tanh, or relu as in DistilBERT."""


SETTINGS = MrpcSettings
