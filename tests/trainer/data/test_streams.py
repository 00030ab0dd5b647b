"""Streams, and examples that are stored in blocks."""

import importlib
import itertools
from pathlib import Path

import numpy as np
import pytest

from launcher.trainer.data.order import DataOrder
from tests.helpers import (
    OWN_CONF,
    column,
    data_problems,
    launcher,
    lines,
    needs,
    only_run,
    own,
    plan,
    problems,
    train,
    workload,
)

SHARDED = ("task.data_shards=4", "batch.global_size=8")
TWO_HOSTS = (
    "hardware=gpu",
    "hardware.simulate=true",
    "hardware.hosts=2",
    "hardware.devices_per_host=1",
)


@pytest.fixture
def tasks():
    plan(*own("stream_tasks.Numbers"))  # which puts tests/own on the path
    return importlib.import_module("stream_tasks")


def numbers(run):
    return [round(line[f"row_{n}"]) for line in lines(run) for n in range(8)]


def in_turns(task, count):
    shards = [task.stream("train", shard, 4, seed=0) for shard in range(4)]
    turns = itertools.chain.from_iterable(zip(*shards, strict=False))
    return [example["number"] for example in itertools.islice(turns, count)]


@pytest.mark.parametrize(
    ("source", "replays"),
    [("generator", True), ("grain", False), ("datasets", False), ("buffered", True)],
)
def test_a_resume_on_other_hosts_goes_on_with_the_same_examples(tasks, source, replays):
    needs("grain"), needs("datasets")
    words = *own("stream_tasks.Numbers", source=source), *SHARDED
    run = train(*words, "train.steps=12")
    tasks.READS.clear()
    train(*words, *TWO_HOSTS, "train.steps=16", "batch.device_iterations=3", folder=run)
    reads, expected = set(tasks.READS), in_turns(tasks.Numbers(source), 16 * 8)
    assert numbers(run) == expected
    assert ("skipping 24 examples in shard 3" in run.log_file.read_text()) == replays
    # The check looks at the first two shards, and Hugging Face reads its current chunk again.
    if source != "datasets":
        assert any(number in reads for number in expected[:80] if number % 4 > 1) == replays
    assert column(run, "eval_loss")


def test_the_shortest_shard_ends_the_run_with_an_evaluation_and_a_checkpoint():
    words = *own("stream_tasks.Numbers", fault="unequal"), *SHARDED, *TWO_HOSTS, "train.steps=50"
    words = *words, "batch.device_iterations=3", "log.every_steps=4"
    run = train(*words)
    for attempt in (run, train(*words, folder=run)):
        status = attempt.status()
        assert (status.state, status.reason) == ("finished", "the stream ended after 5 of 50 steps")
        assert attempt.saved_steps() == [5] and column(attempt, "step") == [0, 4]
        assert lines(attempt)[-1]["row_7"] == 39 and "eval_loss" in lines(attempt)[-1]
    Path("grown").touch()
    assert lines(train(*words, folder=run))[-1]["row_7"] == 399


def test_a_stream_may_refill_one_buffer_and_have_a_default_seed():
    loaded = workload(*own("stream_tasks.Refilling"), "seed=3", "batch.global_size=8")
    assert [int(each["number"]) for each in loaded.data.held_out.examples] == [*range(80)]
    built = [loaded.build(steps)[0, 0].fields["number"] for steps in loaded.read([range(1)])]
    assert np.ravel(built).tolist() == [*range(3, 11)]


def test_a_stream_that_has_changed_is_not_resumed():
    words = *own("stream_tasks.Numbers"), *SHARDED
    run = train(*words, "train.steps=2")
    Path("changed").touch()
    status = train(*words, "train.steps=4", folder=run).status()
    assert status.state == "failed" and "no longer gives what it gave after 4" in status.reason


@pytest.mark.slow
def test_real_processes_are_killed_resumed_on_fewer_and_end_together(tasks):
    needs("mpi4py"), needs("grain")
    expected = in_turns(tasks.Numbers("grain"), 30 * 8)
    Path(f"fatal-{expected[20 * 8 + 1]}").touch()
    words = "--config-dir", OWN_CONF, *SHARDED, "log.every_steps=1", "export=false"
    words = *words, "cluster=mpi", "hardware.hosts=2"
    killed = own("stream_tasks.Killed", source="grain")
    launcher(*words, *killed, "name=killed", "train.steps=30", "checkpoint.every_steps=4", status=1)
    assert 0 < max(only_run("killed").saved_steps()) < 20
    launcher("resume", "outputs/killed", "hardware.hosts=1", "cluster=local")
    assert numbers(only_run("killed")) == expected

    launcher(*words, *own("stream_tasks.Numbers", fault="unequal"), "name=short")
    assert numbers(only_run("short")) == list(range(40))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (own("stream_tasks.Iterable"), "returned a map, which has no length or no random access"),
        (own("stream_tasks.Numbers", fault="unseeded"), "other examples at each call"),
        ((*own("stream_tasks.Numbers", fault="unsharded"), *SHARDED), "same examples for shards"),
        ((*own("stream_tasks.Numbers", fault="shared"), *SHARDED), "changes what shard 0 gives"),
        (own("stream_tasks.Numbers", fault="endless"), "how many to score with eval.max_examples"),
        ((*own("stream_tasks.Numbers"), "train.epochs=2"), "train.epochs=2.0: a stream has no"),
        ((*own("stream_tasks.Numbers"), *TWO_HOSTS), "in a new run task.data_shards=2"),
        (("task=line", "task.data_shards=2"), "does nothing without a stream()"),
        ((*own("stream_tasks.HeldOutStream"), *SHARDED), "no stream is read in shards"),
        (("task=line", "train.shuffle_blocks=2"), "does nothing without block_sizes"),
        (own("stream_tasks.Blocks", fault="short"), "add up to 608, and there are 640"),
    ],
)
def test_a_mistake_is_named(words, expected):
    assert expected in data_problems(*words)


def test_hosts_must_divide_the_shards():
    found = problems(*own("stream_tasks.Numbers"), *TWO_HOSTS, "task.data_shards=3")
    assert "each of the 2 hosts reads whole shards" in found[0]


def test_an_epoch_reads_each_block_once(tasks):
    loaded = workload(*own("stream_tasks.Blocks"), "train.shuffle_blocks=4", "batch.micro=8")
    seen = [loaded.build(range(n, n + 1))[0, 0].fields["number"].ravel() for n in range(80)]
    tasks.READS.clear()
    again = [loaded.build(range(n, n + 1))[0, 0].fields["number"].ravel() for n in range(80, 160)]
    assert 32 <= len(tasks.READS) <= 40
    assert sorted(np.concatenate(seen)) == sorted(np.concatenate(again)) == list(range(640))
    assert (seen[0] != again[0]).any()


def test_blocks_are_mixed_within_a_window():
    order = DataOrder(6400, 100, 0, True, 64, (100,) * 64, window=8)
    blocks = [set(order.indices(step) // 100) for step in range(64)]
    assert all(len(each) == 8 for each in blocks)
    assert blocks[0] == blocks[7] and blocks[7].isdisjoint(blocks[8]) and blocks[0] != {*range(8)}
