"""The FastSpeech2 task: its data, its parts, its five losses and its samples.

The decoder runs on several takes at once. The first has the true durations, pitch and energy, and
is what the losses judge. Evaluation adds a second with the predicted ones, which is synthesis.

Shapes: S tokens, K takes, T frames, H width, M mel bins.
"""

import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.tasks.dropout import Dropout
from launcher.tasks.fastspeech2.corpus import Corpus
from launcher.tasks.fastspeech2.model import (
    Block,
    Conv,
    Postnet,
    Predictor,
    masked,
    regulate_length,
    with_positions,
)
from launcher.tasks.fastspeech2.prepared import Shapes, Stats, Utterances
from launcher.tasks.fastspeech2.samples import write_sample
from launcher.tasks.fastspeech2.settings import FastSpeech2ModelSettings
from launcher.tasks.layers import Dense, truncated_normal
from launcher.tasks.protocol import Example, Results, Task, Workspace

VARIANCES = ("f0", "energy")
VARIANCE_KERNEL_SIZE, VARIANCE_DROPOUT = 9, 0.5

Params = Mapping[str, Any]
Carry = dict[str, Any]


class FastSpeech2(Task):
    def __init__(
        self,
        model: Mapping[str, Any],
        train_files: list[str] | None,
        eval_files: list[str] | None,
        held_out_fraction: float,
        skip_invalid: bool,
        stats_file: str | None,
        sequence_length: int,
        max_frames: int,
        samples: int,
        output_attentions: bool,
        output_hidden_states: bool,
    ) -> None:
        self.sizes = sizes = FastSpeech2ModelSettings(**model)
        self.shapes = Shapes(sequence_length, max_frames, sizes.num_mels, sizes.vocab_size)
        named = {"train": [*map(Path, train_files or ())], "eval": [*map(Path, eval_files or ())]}
        self.corpus = Corpus(named, held_out_fraction, self.shapes, skip_invalid)
        self.stats_file, self.samples = stats_file, samples
        asked = {"attentions": output_attentions, "hidden_states": output_hidden_states}
        self.extra_outputs = [name for name, is_asked in asked.items() if is_asked]
        self.splits: dict[str, Utterances] = {}

    # Data

    def prepare(self, workspace: Workspace) -> None:
        given = workspace.recall("stats.json") or self.stats_file
        stats = Stats.read(Path(given)) if given else None
        self.splits = self.corpus.prepare(workspace, stats)
        with tempfile.TemporaryDirectory() as folder:
            self.splits["eval"].stats.write(file := Path(folder, "stats"))
            workspace.keep(file, "stats.json")

    def examples(self, split: str) -> Utterances | None:
        return self.splits.get(split)

    def generate(self, rng: np.random.Generator) -> Example:
        shapes = self.shapes
        tokens, frames = (rng.integers(n // 2, n) + 1 for n in (shapes.tokens, shapes.frames))
        return shapes.padded(
            {
                "tokens": rng.integers(shapes.vocab_size, size=tokens),
                "durations": rng.multinomial(frames, np.full(tokens, 1 / tokens)),
                "mel": rng.standard_normal((frames, shapes.num_mels), np.float32),
                **{name: rng.standard_normal(tokens) for name in VARIANCES},
            }
        )

    # Model

    def init(self, key: jax.Array) -> Params:
        sizes, keys = self.sizes, iter(jax.random.split(key, 11))
        width, decoder_width = sizes.encoder.hidden_size, sizes.decoder.hidden_size
        adaptor: dict[str, Any] = {
            "duration_predictor": Predictor.init(next(keys), sizes.duration_predictor, sizes)
        }
        for name in VARIANCES:
            adaptor[f"{name}_predictor"] = Predictor.init(
                next(keys), sizes.variance_predictor, sizes
            )
            adaptor[f"{name}_embedding"] = Conv.init(
                next(keys), VARIANCE_KERNEL_SIZE, 1, width, None
            )
        if width != decoder_width:
            adaptor["bridge"] = Dense.init(next(keys), width, decoder_width, None)
        encoder_keys = jax.random.split(next(keys), sizes.encoder_layers)
        init_decoder = jax.vmap(lambda key: Block.init(key, sizes.decoder, sizes))
        return {
            "encoder": {
                "table": truncated_normal(next(keys), (sizes.vocab_size, width), sizes.init_std),
                "blocks": [Block.init(each, sizes.encoder, sizes) for each in encoder_keys],
            },
            "variance_adaptor": adaptor,
            "layers": init_decoder(jax.random.split(next(keys), sizes.num_layers)),
            "mel_head": Dense.init(next(keys), decoder_width, sizes.num_mels, None),
            "postnet": Postnet.init(next(keys), sizes) if sizes.postnet.num_layers else None,
        }

    def encoder(self, params: Params, _: None, example: Example, dropout: Dropout) -> Carry:
        own, is_token_S = params["encoder"], _is_token(example)
        x_SH = with_positions(own["table"][example["tokens"]], is_token_S)
        seen: dict[str, list[jax.Array]] = {"attentions": [], "hidden_states": []}
        for block in own["blocks"]:
            x_SH, attention = block(x_SH, is_token_S, dropout)
            seen["attentions"].append(attention)
            seen["hidden_states"].append(x_SH)
        names = [] if dropout.enabled else self.extra_outputs
        return {"x": x_SH, "seen": {f"encoder_{name}": jnp.stack(seen[name]) for name in names}}

    def variance_adaptor(
        self, params: Params, carry: Carry, example: Example, dropout: Dropout
    ) -> Carry:
        own, x_SH, is_token_S = params["variance_adaptor"], carry["x"], _is_token(example)
        frames = self.shapes.frames
        predicted = {
            name: own[f"{name}_predictor"](x_SH, is_token_S, dropout)
            for name in ("duration", *VARIANCES)
        }

        def take(values: Mapping[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total_SH = x_SH
            for name in VARIANCES:
                embedded_SH = own[f"{name}_embedding"](values[name][:, None])
                total_SH += dropout(embedded_SH, VARIANCE_DROPOUT)
            total_SH = own["bridge"](total_SH) if "bridge" in own else total_SH
            is_frame_T = jnp.arange(frames) < values["durations"].sum()
            x_TH = regulate_length(total_SH, values["durations"], frames)
            return with_positions(x_TH, is_frame_T), is_frame_T

        takes = [take(example)]
        if not dropout.enabled and self.samples:
            durations_S = jnp.clip(
                jnp.exp(predicted["duration"].astype(jnp.float32)) - 1, 0, frames
            )
            takes.append(take(predicted | {"durations": jnp.round(durations_S).astype(jnp.int32)}))
        x_KTH, is_frame_KT = map(jnp.stack, zip(*takes, strict=True))
        seen = carry["seen"] | ({} if dropout.enabled else self._blank_extra_outputs(x_KTH[-1]))
        return {"x": x_KTH, "is_frame": is_frame_KT, "seen": seen, **predicted}

    def _blank_extra_outputs(self, x_TH: jax.Array) -> Carry:
        """Zeros for every layer's attentions and hidden states, since a carry keeps its shapes."""
        frames, heads = len(x_TH), self.sizes.decoder.num_heads
        shapes = {"attentions": (heads, frames, frames), "hidden_states": x_TH.shape}
        return {
            f"decoder_{name}": jnp.zeros((self.sizes.num_layers, *shapes[name]), x_TH.dtype)
            for name in self.extra_outputs
        }

    def layer(self, block: Block, carry: Carry, example: Example, dropout: Dropout) -> Carry:
        x_KTH, attentions = jax.vmap(block, (0, 0, None))(carry["x"], carry["is_frame"], dropout)
        seen = dict(carry["seen"])
        for name, new in (("decoder_attentions", attentions), ("decoder_hidden_states", x_KTH)):
            if name in seen:
                seen[name] = jnp.concatenate([seen[name][1:], new[-1:]])
        return carry | {"x": x_KTH, "seen": seen}

    def mel_head(self, params: Params, carry: Carry, example: Example, dropout: Dropout) -> Carry:
        rest = {name: value for name, value in carry.items() if name != "x"}
        return rest | {"mel_before": params["mel_head"](carry["x"])}

    def postnet(self, params: Params, carry: Carry, example: Example, dropout: Dropout) -> Carry:
        mel_KTM = carry["mel_before"]
        if params["postnet"] is not None:
            mel_KTM += jax.vmap(params["postnet"], (0, 0, None))(
                mel_KTM, carry["is_frame"], dropout
            )
        return carry | {"mel_after": mel_KTM}

    # Losses and samples

    def losses(self, prediction: Carry, example: Example) -> dict[str, jax.Array]:
        """Means over the utterance's own real tokens and frames, so all utterances weigh alike."""

        def mean(errors: jax.Array, mask: jax.Array) -> jax.Array:
            return masked(errors, mask).sum() / jnp.maximum(mask.sum(), 1)

        targets = {
            "duration": jnp.log1p(example["durations"]),
            **{n: example[n] for n in VARIANCES},
        }
        losses = {
            name: mean(jnp.square(prediction[name] - target), _is_token(example))
            for name, target in targets.items()
        }
        for name in ("mel_before", "mel_after"):
            errors_T = jnp.abs(prediction[name][0] - example["mel"]).mean(axis=-1)
            losses[name] = mean(errors_T, prediction["is_frame"][0])
        return losses

    def decode(self, prediction: Carry, example: Example) -> Carry:
        if not self.samples:
            return {}
        frames_K = prediction["is_frame"].sum(axis=1)
        return {"mel": prediction["mel_after"], "frames": frames_K, "seen": prediction["seen"]}

    def score(self, results: Results) -> dict[str, float]:
        if results.is_rehearsal:
            return {}
        held_out = self.splits.get("eval")
        for index, (example, decoded) in enumerate(itertools.islice(results, self.samples)):
            name = held_out.ids[index] if held_out else f"generated-{index}"
            write_sample(
                results.folder, name, example, decoded, held_out.stats if held_out else None
            )
        return {}


def _is_token(example: Example) -> jax.Array:
    return jnp.arange(len(example["tokens"])) < example["length"]
