"""Schemas of `task=fastspeech2`."""

from typing import Annotated, Literal

from launcher.config.fields import BelowOne, Count, Index, Key, Positive, Settings, Text
from launcher.config.task import Parts
from launcher.tasks.settings import BuiltInTask


class BlockSettings(Settings):
    hidden_size: Count = 64
    num_heads: Count = 2
    ff_size: Count = 128
    kernel_size: Count = 3
    activation: Literal["mish", "relu", "gelu", "gelu_tanh", "swish", "tanh", "identity"] = "mish"


class PredictorSettings(Settings):
    num_layers: Count = 2
    filters: Count = 64
    kernel_size: Count = 3
    dropout: BelowOne = 0.5


class PostnetSettings(Settings):
    num_layers: Index = 3
    filters: Count = 64
    kernel_size: Count = 5
    dropout: BelowOne = 0.1


class FastSpeech2ModelSettings(Settings):
    num_layers: Count = 2
    encoder_layers: Count = 2
    vocab_size: Count = 149
    num_mels: Count = 80
    max_positions: Count = 2048
    dropout: BelowOne = 0.2
    attention_dropout: BelowOne = 0.1
    layer_norm_eps: Positive = 1e-3
    init_std: Positive = 0.02
    encoder: BlockSettings = BlockSettings.model_construct()
    decoder: BlockSettings = BlockSettings.model_construct()
    duration_predictor: PredictorSettings = PredictorSettings.model_construct()
    variance_predictor: PredictorSettings = PredictorSettings.model_construct()
    postnet: PostnetSettings = PostnetSettings.model_construct()


class FastSpeech2Settings(BuiltInTask):
    TARGET = "launcher.tasks.fastspeech2.FastSpeech2"

    parts: Parts = Parts.model_construct(
        before=("encoder", "variance_adaptor"), after=("mel_head", "postnet"), ties={}
    )
    model: Annotated[FastSpeech2ModelSettings, Key.OF_THE_WEIGHTS] = (
        FastSpeech2ModelSettings.model_construct()
    )
    held_out_fraction: BelowOne = 0.05
    stats_file: Annotated[Text | None, Key.OF_THE_WEIGHTS] = None
    sequence_length: Count = 189
    max_frames: Count = 870
    skip_invalid: bool = False
    samples: Index = 2
    output_attentions: bool = False
    output_hidden_states: bool = False


SETTINGS = FastSpeech2Settings
