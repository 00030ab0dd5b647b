"""The language-model task: its data, its parts, its loss and its samples.

Shapes: S positions, H width.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.errors import InputError
from launcher.tasks.causal_lm import attention, corpus, model, names
from launcher.tasks.causal_lm.corpus import Mixture, StoredRows, StreamedMixture, StreamedSource
from launcher.tasks.causal_lm.documents import Document, Reader
from launcher.tasks.causal_lm.model_settings import (
    DEFAULT_VOCAB_SIZE,
    DecoderSettings,
    to_transformers,
)
from launcher.tasks.causal_lm.packing import Packer, example_of
from launcher.tasks.causal_lm.sampling import continue_prompts
from launcher.tasks.causal_lm.settings import LoraSettings, sources
from launcher.tasks.causal_lm.tokenizer import (
    CONFIG,
    TEMPLATE,
    TOKENIZER,
    Tokenizer,
    learn_tokenizer,
)
from launcher.tasks.dropout import Dropout
from launcher.tasks.preparing import cached_with_notes
from launcher.tasks.protocol import (
    EvaluationContext,
    Example,
    Examples,
    Results,
    Task,
    Tensors,
    Workspace,
)
from launcher.tasks.target import current_target

Params = Mapping[str, Any]

DEFAULT_PROMPTS, DEFAULT_PROMPT_LENGTH = 2, 16
MAX_CHARACTERS_TO_LEARN_FROM = 2**27


class CausalLm(Task):
    evaluates_on_every_host = True
    imports_by_name = True

    def __init__(
        self,
        model: Mapping[str, Any],
        lora: Mapping[str, Any],
        train_files: list[str] | None,
        eval_files: list[str] | None,
        sequence_length: int,
        tokenizer_file: str | None,
        tokenizer_config_file: str | None,
        chat_template_file: str | None,
        text_field: str | None,
        messages_field: str | None,
        held_out_fraction: float,
        packing: bool,
        mixture: Mapping[str, float],
        streaming: bool,
        prompts: Sequence[str],
        sample_length: int,
        temperature: float,
    ) -> None:
        self.sizes, self.lora = DecoderSettings(**model), LoraSettings(**lora)
        self.train_files = [Path(file) for file in train_files or ()]
        self.eval_files = [Path(file) for file in eval_files or ()]
        self.sequence_length, self.packing = sequence_length, packing
        self.mixture, self.streaming = mixture, streaming
        self.reader = Reader(text_field, messages_field, 0 if eval_files else held_out_fraction)
        self.prompts, self.sample_length, self.temperature = prompts, sample_length, temperature
        self._config_file, self._template_file = (
            x and Path(x) for x in (tokenizer_config_file, chat_template_file)
        )
        self.tokenizer = self._read_tokenizer(Path(tokenizer_file)) if tokenizer_file else None
        self.vocab_size = self.sizes.vocab_size or (
            self.tokenizer.size if self.tokenizer else DEFAULT_VOCAB_SIZE
        )
        self._is_pretrained = False
        self._prompt_ids: list[list[int]] = []

    # Data

    def prepare(self, workspace: Workspace) -> None:
        self.workspace = workspace
        tokenizer = self.tokenizer = self._find_tokenizer(workspace)
        if tokenizer.size > self.vocab_size:
            raise InputError(
                f"task.model.vocab_size={self.vocab_size}: the tokenizer has {tokenizer.size:,} "
                f"tokens; use {tokenizer.size} or more"
            )
        for name, file in tokenizer.files.items():
            workspace.keep(file, name)
        files = self.train_files or self.eval_files
        self._is_chat = bool(files) and all(map(self.reader.holds_conversations, files))
        self._prompt_ids = [tokenizer.encode_prompt(each, self._is_chat) for each in self.prompts]

    def prepare_generated(self, workspace: Workspace) -> None:
        if not self.tokenizer and workspace.recall(TOKENIZER):
            self.tokenizer = self._find_tokenizer(workspace)
        for name, file in self.tokenizer.files.items() if self.tokenizer else ():
            workspace.keep(file, name)

    def _read_tokenizer(self, file: Path) -> Tokenizer:
        return Tokenizer(file, self._config_file or None, self._template_file or None)

    def _find_tokenizer(self, workspace: Workspace) -> Tokenizer:
        def learn(folder: Path) -> None:
            parts = [self.reader.of_split(files, "train") for files, _ in self._sources]
            share = MAX_CHARACTERS_TO_LEARN_FROM // len(parts)
            texts = itertools.chain.from_iterable(_first_texts(each, share) for each in parts)
            learn_tokenizer(texts, self.vocab_size, folder, is_qwen2)

        if self.tokenizer:
            return self.tokenizer
        if file := workspace.recall(TOKENIZER):
            return Tokenizer(file, workspace.recall(CONFIG), workspace.recall(TEMPLATE))
        if self._is_pretrained:
            raise InputError(
                "task.tokenizer_file=null: no tokenizer.json lies with task.init_from, and a new "
                "one would not fit its weights; name the one that they were trained with"
            )
        is_qwen2 = self.sizes.architecture == "qwen2"
        settings = [*self._reading_settings, self.vocab_size, sorted(self.mixture), is_qwen2]
        return self._read_tokenizer(
            workspace.cached("tokenizer", self.train_files, settings, learn) / TOKENIZER
        )

    @property
    def _sources(self) -> list[tuple[corpus.NumberedFiles, float]]:
        if not self.train_files:
            return [([(0, None)], 1.0)]
        numbers = {str(file): number for number, file in enumerate(self.train_files)}
        parts = sources(list(numbers), self.mixture)
        return [([(numbers[x], Path(x)) for x in files], share) for files, share in parts]

    @property
    def _reading_settings(self) -> list[Any]:
        demo = [] if self.train_files else [each.text for each in self.reader.documents(None)]
        return [corpus.FORMAT_VERSION, *dataclasses.astuple(self.reader), demo]

    def _packer(self) -> Packer:
        assert self.tokenizer is not None
        return Packer(self.tokenizer, self.sequence_length, self.packing)

    def examples(self, split: str) -> Examples | None:
        if split == "eval":
            held_out = self._held_out()
            self._prompt_ids = self._prompt_ids or self._starts_of(held_out)
            return held_out
        if self.streaming:
            return None
        parts = [
            self._stored(files, split, self.reader.of_split(files, split))
            for files, _ in self._sources
        ]
        if not self.mixture:
            return parts[0]
        for part, (files, _) in zip(parts, self._sources, strict=True):
            if not len(part):
                raise InputError(f"{files[0][1]}: leaves nothing to train on; give more data")
        return Mixture(parts, [share for _, share in self._sources])

    def stream(self, split: str, shard: int, shards: int, seed: int) -> StreamedMixture:  # type: ignore[override]
        parts = [
            StreamedSource(x, self.reader, self._packer(), shard, shards, seed)
            for x, _ in self._sources
        ]
        return StreamedMixture(parts, [share for _, share in self._sources], self.sequence_length)

    def _held_out(self) -> StoredRows:
        if self.eval_files:
            documents = itertools.chain.from_iterable(map(self.reader.documents, self.eval_files))
            return self._stored([(-1, file) for file in self.eval_files], "eval", documents)
        files = sorted(each for own, _ in self._sources for each in own)
        return self._stored(files, "eval", self.reader.of_split(files, "eval"))

    def _stored(
        self, files: corpus.NumberedFiles, split: str, documents: Iterable[Document]
    ) -> StoredRows:
        def build(folder: Path) -> Iterator[str]:
            corpus.write_rows(folder, documents, packer)
            yield from packer.notes()

        packer, numbers = self._packer(), [number for number, _ in files]
        paths = [*packer.tokenizer.files.values(), *(file for _, file in files if file)]
        settings = [*self._reading_settings, numbers, split, self.sequence_length, self.packing]
        folder = cached_with_notes(self.workspace, "causal_lm", paths, settings, build, split)
        return StoredRows(folder, self.sequence_length)

    def _starts_of(self, rows: StoredRows) -> list[list[int]]:
        """Prompts from held-out documents: a text's first tokens, or all before the first reply."""
        windows = (window for index in range(len(rows)) for window in rows.row(index))
        return [
            (
                ~window[: np.argmax(window >= 0)]
                if window[0] < 0
                else window[:DEFAULT_PROMPT_LENGTH]
            ).tolist()
            for window in itertools.islice(windows, DEFAULT_PROMPTS)
        ]

    def generate(self, rng: np.random.Generator) -> Example:
        cut = rng.integers(2, self.sequence_length)
        tokens = rng.integers(self.vocab_size, size=self.sequence_length + 2)
        return example_of([tokens[:cut], tokens[cut:]], self.sequence_length)

    # Model

    def init(self, key: jax.Array) -> Params:
        return model.init_decoder(key, self.sizes, self.lora, self.vocab_size)

    def axes(self) -> Mapping[str, Sequence[str | None]]:
        axes: dict[str, Sequence[str | None]] = {"*.table": ("vocab", "embed")}
        for name, split in {
            "query": "heads",
            "key": "heads",
            "value": "heads",
            "gate": "mlp",
            "up": "mlp",
        }.items():
            axes |= {f"*.{name}.kernel": ("embed", split), f"*.{name}.bias": (split,)}
            axes[f"*.{name}.lora_b"] = ("rank", split)
        for name, split in {"output": "heads", "down": "mlp"}.items():
            axes |= {f"*.{name}.kernel": (split, "embed"), f"*.{name}.lora_a": (split, "rank")}
        return axes

    def embedding(self, params: Params, _: None, example: Example, dropout: Dropout) -> jax.Array:
        x_SH = params["embedding"]["table"][example["tokens"]]
        if self.sizes.pad_token_id is None:
            return x_SH
        is_pad_S1 = example["tokens"][:, None] == self.sizes.pad_token_id % self.vocab_size
        return jnp.where(is_pad_S1, jax.lax.stop_gradient(x_SH), x_SH)

    def layer(
        self, layer: model.DecoderLayer, x_SH: jax.Array, example: Example, dropout: Dropout
    ) -> jax.Array:
        attend = functools.partial(
            attention.attend, segments_S=example["segments"], window=self.sizes.sliding_window
        )
        return layer(x_SH, example["positions"], attend)

    def head(self, params: Params, x_SH: jax.Array, example: Example, dropout: Dropout) -> Any:
        """Each position's loss. Only a model that is being served gives its logits."""
        x_SH, table = params["head"]["norm"](x_SH), model.output_table(params)
        if current_target().is_serving:
            return {"logits": model.logits_of(x_SH, table)}
        return {"losses": model.token_losses(x_SH, table, example["labels"])}

    # Losses, scores and samples

    def losses(self, prediction: Any, example: Example) -> dict[str, jax.Array]:
        return {"loss": prediction["losses"].sum()}

    def counts(self, example: Example) -> dict[str, float]:
        return {"loss": int(np.count_nonzero(example["labels"] >= 0))}

    def decode(self, prediction: Any, example: Example) -> jax.Array:
        return prediction["losses"].sum()

    def score(self, results: Results) -> dict[str, float]:
        total = count = 0.0
        for example, loss in results:
            total, count = total + float(loss), count + self.counts(example)["loss"]
        return {"perplexity": float(np.exp(min(total / count, 700)))}

    def evaluate(self, params: Any, state: None, context: EvaluationContext) -> None:
        if not (self.sample_length and self._prompt_ids and (tokenizer := self.tokenizer)):
            return
        prompts, key = self._prompt_ids, context.key()
        samples = continue_prompts(
            params, prompts, self.sample_length, self.temperature, key, tokenizer.size
        )
        ends = tokenizer.special_ids if self._is_chat else {tokenizer.end}
        with (context.folder / "samples.jsonl").open("w", encoding="utf-8") as file:
            for prompt, sample in zip(prompts, samples.tolist(), strict=True):
                ids = list(itertools.takewhile(lambda each: each not in ends, sample))
                texts = {"prompt": tokenizer.decode(prompt), "sample": tokenizer.decode(ids)}
                print(
                    json.dumps({"step": context.step, **texts, "ids": ids}, ensure_ascii=False),
                    file=file,
                )

    # Others' weights

    def import_weights(self, tensors: Tensors) -> Tensors:
        tensors = names.imported(tensors)
        if self.sizes.tie_embeddings and "head.table" in tensors:
            # Of two tied tensors, a file may hold either.
            tensors.setdefault("embedding.table", tensors["head.table"])
        self._is_pretrained = "embedding.table" in tensors
        return tensors

    def export_weights(self, tensors: Tensors) -> Tensors:
        return names.exported(tensors, self.lora.scale)

    def transformers_config(self, run: Path) -> dict[str, Any]:
        tokenizer = Tokenizer(run / TOKENIZER, None, None) if (run / TOKENIZER).is_file() else None
        marks: dict[str, Any] = {
            f"{x}_token_id": tokenizer and tokenizer.id_of(f"{x}_token") for x in ("bos", "eos")
        }
        if tokenizer and (end := tokenizer.end_of_reply()) not in (None, tokenizer.end):
            marks["eos_token_id"] = [tokenizer.end, end]  # generation stops at either
        return to_transformers(self.sizes, self.vocab_size) | marks

    def tokenizer_files(self, run: Path) -> dict[str, bytes]:
        files = (run / name for name in (TOKENIZER, CONFIG, TEMPLATE))
        return {file.name: file.read_bytes() for file in files if file.is_file()}


def _first_texts(documents: Iterable[Document], characters: int) -> Iterator[str]:
    for document in documents:
        yield document.text
        if (characters := characters - len(document.text)) <= 0:
            return
