"""The keys and checks of `task=fastspeech2`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from launcher.config.fields import BelowOne, Count, Index, Key, Positive, Settings, Text, unused
from launcher.config.task import Parts
from launcher.tasks.settings import BuiltInTask, check_heads, check_positions


class BlockSettings(Settings):
    hidden_size: Count = 64
    """The width."""
    num_heads: Count = 2
    """Attention heads; they must divide the width."""
    ff_size: Count = 128
    """The width between the two convolutions."""
    kernel_size: Count = 3
    """Of both convolutions."""
    activation: Literal["mish", "relu", "gelu", "gelu_tanh", "swish", "tanh", "identity"] = "mish"
    """mish, relu, gelu, gelu_tanh, swish, tanh or identity."""


class PredictorSettings(Settings):
    num_layers: Count = 2
    """Convolutions."""
    filters: Count = 64
    """Their width."""
    kernel_size: Count = 3
    """In tokens."""
    dropout: BelowOne = 0.5
    """After each."""


class PostnetSettings(Settings):
    num_layers: Index = 3
    """Convolutions; 0 leaves the postnet out."""
    filters: Count = 64
    """Their width."""
    kernel_size: Count = 5
    """In frames."""
    dropout: BelowOne = 0.1
    """After each."""


class FastSpeech2ModelSettings(Settings):
    num_layers: Count = 2
    """Decoder blocks, which are the stack of layers."""
    encoder_layers: Count = 2
    """Encoder blocks."""
    vocab_size: Count = 149
    """Rows of the token table; token 0 is padding."""
    num_mels: Count = 80
    """Mel bins."""
    max_positions: Count = 2048
    """Rows of the fixed position table."""
    dropout: BelowOne = 0.2
    """On each block's two outputs."""
    attention_dropout: BelowOne = 0.1
    """On attention probabilities."""
    layer_norm_eps: Positive = 1e-3
    """Added to the variance."""
    init_std: Positive = 0.02
    """Of the truncated normal that the token table and the blocks start from."""
    encoder: BlockSettings = BlockSettings.model_construct()
    decoder: BlockSettings = BlockSettings.model_construct()
    duration_predictor: PredictorSettings = PredictorSettings.model_construct()
    variance_predictor: PredictorSettings = PredictorSettings.model_construct()
    postnet: PostnetSettings = PostnetSettings.model_construct()


class FastSpeech2Settings(BuiltInTask):
    TARGET = "launcher.tasks.fastspeech2.FastSpeech2"
    SIDECAR_FILES = {"stats_file": ("stats.json",)}

    parts: Parts = Parts.model_construct(
        before=("encoder", "variance_adaptor"), after=("mel_head", "postnet"), ties={}
    )
    model: Annotated[FastSpeech2ModelSettings, Key.OF_THE_WEIGHTS] = (
        FastSpeech2ModelSettings.model_construct()
    )
    held_out_fraction: BelowOne = 0.05
    """The share of wavs held out when there are no eval_files."""
    stats_file: Annotated[Text | None, Key.OF_THE_WEIGHTS] = None
    """A run's stats.json, to standardise with; null is that of init_from, or the data's own."""
    sequence_length: Count = 189
    """Tokens per utterance, with padding."""
    max_frames: Count = 870
    """Mel frames per utterance, with padding."""
    skip_invalid: bool = False
    """Count and leave out faulty or overlong utterances, in place of refusing them."""
    samples: Index = 2
    """Held-out utterances to write pictures and audio of."""
    output_attentions: bool = False
    """Also write their attention maps."""
    output_hidden_states: bool = False
    """Also write their hidden states."""

    @property
    def holds_out_data(self) -> bool:
        return True

    def problems(self, is_inference: bool) -> Iterator[str]:
        yield from super().problems(is_inference)
        model = self.model
        for name, block in (("encoder", model.encoder), ("decoder", model.decoder)):
            yield from check_heads(f"task.model.{name}", block.num_heads, block.hidden_size)
        yield from check_positions(
            "task.sequence_length", self.sequence_length, model.max_positions
        )
        yield from check_positions("task.max_frames", self.max_frames, model.max_positions)
        if self.samples == 0:
            names = ["output_attentions", "output_hidden_states"]
            yield from unused(self, "task", names, "with task.samples=0")


SETTINGS = FastSpeech2Settings
