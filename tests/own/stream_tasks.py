"""Streams of numbers. A step's metrics spell out which it has seen, and where."""

import itertools
import os
import random
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import launcher

READS = []


def read(number):
    READS.append(number)
    return {"number": number}


def is_kept(example):
    return example["number"] % 3 != 0


def from_generator(ours, others, seed):
    rng = random.Random(seed)
    sources = [map(read, rng.sample(each, len(each))) for each in (ours, others)]
    while example := next(rng.choice(sources), None):
        yield from filter(is_kept, [example])


def from_grain(ours, others, seed):
    import grain

    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    sources = [
        grain.MapDataset.source(each)
        .shuffle(seed)
        .map(read)
        .filter(is_kept)
        .to_iter_dataset(options)
        for each in (ours, others)
    ]
    return grain.IterDataset.mix(sources, [2, 1])


def from_datasets(ours, others, seed, has_buffer=False):
    import datasets

    sources = [
        datasets.Dataset.from_dict({"number": each}).shuffle(seed).to_iterable_dataset(4)
        for each in (ours, others)
    ]
    sources = [x.map(lambda row: read(row["number"])).filter(is_kept) for x in sources]
    if has_buffer:
        sources[1] = sources[1].shuffle(seed, buffer_size=10)
    return datasets.interleave_datasets(sources, [0.6, 0.4], seed)


SOURCES = {
    "generator": from_generator,
    "grain": from_grain,
    "datasets": from_datasets,
    "buffered": lambda *arguments: from_datasets(*arguments, has_buffer=True),
}


class Numbers(launcher.BatchTask):
    def __init__(self, source="generator", fault=None):
        self.source, self.fault = source, fault

    def stream(self, split, shard, shards, seed):
        if split == "eval":
            count = itertools.count() if self.fault == "endless" else range(5)
            return ({"number": number} for number in count)
        if self.fault == "unequal":
            is_short = shard == 1 and not Path("grown").exists()
            return map(read, range(shard, 44 if is_short else 400, shards))
        if self.fault == "shared":
            random.seed(seed + shard)
            return (read(random.randrange(4000)) for _ in range(100))
        if self.fault == "unseeded":
            seed = random.randrange(2**30)
        if self.fault == "unsharded":
            shard = 0
        if Path("changed").exists():
            seed += 1
        ours, others = (list(range(start + shard, start + 4000, shards)) for start in (0, 4000))
        return SOURCES[self.source](ours, others, seed + shard)

    def init(self, key):
        return jnp.zeros(())

    def predict(self, params, state, batch, context):
        return params + batch["number"] / 4000, state

    def losses(self, prediction, batch):
        return {"square": prediction**2}

    def metrics(self, prediction, batch):
        return {f"row_{n}": jnp.full(len(prediction), x) for n, x in enumerate(batch["number"])}


class Killed(Numbers):
    """Rank 1 is killed at the number N for which there is a file `fatal-N`."""

    def augment(self, example, rng):
        if os.environ.get("PMI_RANK") == "1" and Path(f"fatal-{example['number']}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return example


class Refilling(Numbers):
    def stream(self, split, shard, shards, seed=100):
        example = {"number": np.zeros((), np.int32)}
        for number in range(seed, seed + 80):
            example["number"][...] = number
            yield example


class Iterable(Numbers):
    def examples(self, split):
        return map(read, range(100))


class RowGroups:
    """Remembers one block, as a reader of Parquet files would."""

    def __init__(self, block_sizes):
        self.block_sizes, self.ends, self.open = block_sizes, np.cumsum(block_sizes), None

    def __len__(self):
        return 640

    def __getitem__(self, index):
        if (block := np.searchsorted(self.ends, index, "right")) != self.open:
            self.open = block
            READS.append(block)
        return {"number": index}


class Blocks(Numbers):
    def examples(self, split):
        return RowGroups([20, 0, 12] * (19 if self.fault else 20)) if split == "train" else []


class HeldOutStream(Numbers):
    def examples(self, split):
        return [{"number": number} for number in range(64)] if split == "train" else None
