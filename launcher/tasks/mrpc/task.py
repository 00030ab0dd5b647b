"""The MRPC task: its data, its head and its scores."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.tasks.bert.fine_tuning import FineTuning, TextEncoder
from launcher.tasks.bert.model import init_classifier
from launcher.tasks.bert.task import Params
from launcher.tasks.bert.vocabulary import Vocabulary
from launcher.tasks.dropout import Dropout
from launcher.tasks.layers import ACTIVATIONS, cross_entropy
from launcher.tasks.mrpc.pairs import UNLABELLED, read_pairs
from launcher.tasks.preparing import InvalidItems, Ragged
from launcher.tasks.protocol import Example, Results, Tensors

# Part of the cache key. Raise it when the files, or the way pairs are cut, change.
FORMAT_VERSION = 1


class Pairs:
    def __init__(self, folder: Path, vocabulary: Vocabulary, sequence_length: int) -> None:
        self._vocabulary, self._length = vocabulary, sequence_length
        self._firsts, self._seconds = Ragged(folder / "first"), Ragged(folder / "second")
        # Each pair's file (by number), its index there, and its label.
        self.rows: list[list[int]] = json.loads((folder / "rows.json").read_bytes())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        pair = self._vocabulary.pair(self._firsts[index], self._seconds[index], self._length)
        return pair | {"label": np.int32(self.rows[index][2])}


class Mrpc(FineTuning):
    HEAD = "SequenceClassification"

    def __init__(self, pooler_activation: str, **shared: Any) -> None:
        super().__init__(**shared)
        self.pooler_activation = pooler_activation
        self.held_out: Pairs | None = None

    # Data

    def texts(self, files: list[Path]) -> Iterator[str]:
        for file in files:
            for pair in read_pairs(file, False, InvalidItems("row", skip_invalid=True)):
                yield from (pair.first, pair.second)

    def examples(self, split: str) -> Pairs | None:
        if not self.files[split]:
            return None
        folder = self.prepared("mrpc", split, FORMAT_VERSION, lambda *to: self._build(split, *to))
        pairs = Pairs(folder, self.vocabulary, self.sequence_length)
        if split == "eval":
            self.held_out = pairs
        return pairs

    def _build(self, split: str, folder: Path, encoder: TextEncoder) -> Iterator[str]:
        invalid = InvalidItems("row", self.skip_invalid)
        pairs = [
            (number, pair)
            for number, file in enumerate(self.files[split])
            for pair in read_pairs(file, split == "train", invalid)
        ]
        yield from invalid.report()
        firsts = [ids for ids, _ in encoder.encode(pair.first for _, pair in pairs)]
        seconds = [ids for ids, _ in encoder.encode(pair.second for _, pair in pairs)]
        room, too_long = self.sequence_length - 3, 0
        for index, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
            too_long += len(first) + len(second) > room
            # Each may use half of the room, and whatever the other leaves of its half.
            firsts[index] = first = first[: max((room + 1) // 2, room - len(second))]
            seconds[index] = second[: room - len(first)]
        Ragged.write(folder / "first", firsts)
        Ragged.write(folder / "second", seconds)
        (folder / "rows.json").write_text(json.dumps([[n, p.index, p.label] for n, p in pairs]))
        if too_long:
            yield f"{too_long:,} of {len(pairs):,} pairs are cut to task.sequence_length"

    def generate(self, rng: np.random.Generator) -> Example:
        first, second = (self.random_words(rng, (self.sequence_length - 3) // 2) for _ in range(2))
        pair = self.vocabulary.pair(first, second, self.sequence_length)
        return self.augment(pair | {"label": np.int32(rng.integers(2))}, rng)

    # Model

    def init(self, key: jax.Array) -> Params:
        encoder, head = jax.random.split(key)
        return {**self.init_encoder(encoder), "pair_head": init_classifier(head, self.sizes)}

    def import_weights(self, tensors: Tensors) -> Tensors:
        """Also load the pooler of the next-sentence head into the pair head."""
        tensors = super().import_weights(tensors)
        return {n.replace("nsp_head.pooler", "pair_head.pooler"): x for n, x in tensors.items()}

    @property
    def is_distilled(self) -> bool:
        return self.pooler_activation == "relu"

    def pair_head(self, params: Params, x_SH: jax.Array, example: Example, dropout: Dropout) -> Any:
        head = params["pair_head"]
        pooled = ACTIVATIONS[self.pooler_activation](head["pooler"](x_SH[0]))
        return head["classifier"](dropout(pooled, self.sizes.dropout))

    # Losses and scores

    def losses(self, prediction: jax.Array, example: Example) -> dict[str, jax.Array]:
        label = example["label"]
        return {"loss": jnp.where(label == UNLABELLED, 0, cross_entropy(prediction, label))}

    def counts(self, example: Example) -> dict[str, float]:
        return {"loss": float(example["label"] != UNLABELLED)}

    def decode(self, prediction: jax.Array, example: Example) -> jax.Array:
        return prediction.argmax()

    def score(self, results: Results) -> dict[str, float]:
        outcomes = [(int(example["label"]), int(guess)) for example, guess in results]
        if self.held_out:
            self._write_predictions(self.held_out, [guess for _, guess in outcomes], results.folder)
        tally = Counter(outcome for outcome in outcomes if outcome[0] != UNLABELLED)
        if not tally:
            return {}
        found, wrong = tally[1, 1], tally[0, 1] + tally[1, 0]
        f1 = 2 * found / (2 * found + wrong) if found else 0.0
        return {"accuracy": 1 - wrong / tally.total(), "f1": f1, "pairs": tally.total()}

    def _write_predictions(self, pairs: Pairs, guesses: list[int], folder: Path) -> None:
        """Write the predictions as GLUE takes them, with one file for each that was read."""
        files = self.files["eval"]
        for number, file in enumerate(files):
            rows = zip(pairs.rows, guesses, strict=False)
            lines = [f"{index}\t{guess}\n" for (own, index, _), guess in rows if own == number]
            name = f"predictions-{number + 1}-{file.stem}" if files[1:] else "predictions"
            (folder / f"{name}.tsv").write_text("".join(["index\tprediction\n", *lines]))
