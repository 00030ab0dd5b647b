import threading
import time

import numpy as np
import pytest

from launcher.config.values import format_value, leaves
from launcher.errors import InputError
from launcher.trainer.data.feeder import prefetched
from launcher.trainer.runners.xla.runner import XlaRunner
from tests.helpers import column, oracle, problems, train, workload

FED_CASES = [
    "single_host_train",
    "single_host_eval_ring",
    "per_host",
    "per_host_ring",
    "per_host_two_core_replicas",
    "per_core_replica_spans_hosts",
    "per_core_ignores_assignment",
    "partitioned_one_replica",
    "partitioned_uneven",
    "presharded_per_host_ring",
]


def case(name):
    reference = oracle("infeed_oracle.json")
    (found,) = (each for each in reference["cases"] if each["name"] == name)
    return reference["about"]["defaults"] | found["config"], found["expect"]


def overrides_for(options):
    kind = "per_host" if options["use_per_host_infeed"] else "single_host"
    kind = "per_core" if options["use_per_core_infeed"] else kind
    kind = "partitioned" if options["use_partitioned_infeed_queue"] else kind
    cores = options["cores_per_replica"]
    task = ["task=stack", "execution_mode=sharded", f"task.model.num_layers={cores}"]
    if options["presharded"]:
        task = ["task=fields", "task._target_=own_tasks.Collated", "task.odd=sharded"]
    return [
        *task,
        f"infeed={kind}",
        f"infeed.parallelism={options['tpu_infeed_parallelism']}",
        f"hardware.hosts={options['hosts']}",
        f"hardware.devices_per_host={options['cores_per_host']}",
        f"hardware.assignment={format_value(options['assignment'])}",
        f"batch.micro={options['batch_per_replica']}",
        "train.shuffle=false",
    ]


@pytest.mark.parametrize("name", FED_CASES)
def test_planned_and_delivered_rows_equal_the_oracle(name):
    options, expected = case(name)
    loaded = workload(*overrides_for(options))
    planned = loaded.plan.to_json()["infeed"]["eval_enqueues" if options["do_eval"] else "enqueues"]
    assert [
        {
            "host": e["host"],
            "ordinal": e["ordinal"],
            "ids": [1000 * e["producer"] + row for row in range(*e["rows"])],
        }
        for e in planned
    ] == expected["enqueues"]

    if options["do_eval"]:
        _, blocks = loaded.batcher.for_evaluation(loaded.data.main, range(expected["global_batch"]))
    else:
        blocks = loaded.build(range(1))
    batch = loaded.feeder.deliver(blocks)
    numbers = batch.fields["ids" if options["presharded"] else "id"]
    arrived = {}
    for shard, mask in zip(numbers.addressable_shards, batch.mask.addressable_shards, strict=True):
        core = divmod(shard.device.id, options["cores_per_host"])
        arrived[core] = np.asarray(shard.data)[np.asarray(mask.data)].tolist()

    producers = [producer["host"] for producer in expected["producers"]]
    for enqueue in expected["enqueues"]:
        rows = [
            producers.index(n // 1000) * expected["infeed_batch"] + n % 1000 for n in enqueue["ids"]
        ]
        assert arrived.pop((enqueue["host"], enqueue["ordinal"])) == rows
    assert not any(arrived.values())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("quirk_partitioned_per_host", "feeds one replica, and batch.replicas=2"),
        ("quirk_partitioned_two_replicas", "feeds one replica, and batch.replicas=2"),
        ("err_per_core_without_per_host", "a replica has 1"),
        ("err_per_core_one_partition", "a replica has 1"),
        ("err_replica_larger_than_host", "8 devices, more than hardware.devices_per_host=4"),
    ],
)
def test_the_oracles_wrong_layouts_are_refused_by_the_plan(name, words):
    (problem,) = problems(*overrides_for(case(name)[0]))
    assert words in problem


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("execution_mode=pipeline infeed=per_core batch.micro=5", "use batch.micro=6"),
        ("hardware.hosts=2 batch.replicas=3", "hold [2, 1] of the replicas' first devices"),
        ("hardware.hosts=2 batch.replicas=1", "host 1 would have no device in use"),
        (
            "execution_mode=sharded hardware={hosts:2,assignment:[[[0,0],[1,0]],[[0,1],[1,1]]]}",
            "hold [2, 0]",
        ),
        ("hardware.hosts=0", "hardware.hosts=0: should be greater"),
        ("infeed.num_partitions=2", "unknown key"),
    ],
)
def test_other_wrong_layouts_are_refused_by_the_plan(overrides, words):
    (problem,) = problems(*overrides.split())
    assert words in problem


COLLATED = "task._target_=own_tasks.Collated"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("task.odd=dynamic", r"field d has shape \(1,\) in one example and \(2,\)"),
        ("task.odd=string", r"task.passthrough=\[text\]"),
        ("task.odd=huge", "holds 8589934592, which int32 cannot"),
        ("task.odd=sparse", "field sp is sparse"),
        (f"{COLLATED} task.odd=scalar", "field s no batch axis"),
        (f"{COLLATED} task.odd=short", "7 rows; it should have 8"),
        (f"{COLLATED} task.odd=too_few", "3 shards, and this host feeds 4"),
        (f"{COLLATED} task.odd=too_many", "8 shards, and this host feeds 4"),
        (f"{COLLATED} task.odd=unlike", r"\['other'\] in place of the fields \['ids'\]"),
        (f"{COLLATED} task.odd=sharded infeed=single_host", "use infeed=per_host"),
    ],
)
def test_fields_that_cannot_be_fed_are_refused_before_any_compile(overrides, words):
    with pytest.raises(InputError, match=words):
        workload("task=fields", "batch.micro=2", "batch.replicas=4", *overrides.split())


def test_fields_are_dropped_passed_through_and_looked_up_as_in_the_oracle():
    options, expected = case("key_filtering")
    # Upstream passes over a key that no example has. Here it counts as a typo.
    passthrough = [key for key in options["cpu_passthrough_keys"] if key != "absent"]
    loaded = workload(
        "task=fields",
        "task._target_=own_tasks.Filtered",
        f"task.passthrough={format_value(passthrough)}",
        "batch.micro=4",
    )
    examples, blocks = loaded.batcher.for_evaluation(loaded.data.main, range(4))
    fed = dict(leaves(blocks[0, 0].fields))
    assert fed.pop("looked_up_sp").ravel().tolist() == [10, 20, 30, 10]
    assert sorted(fed) == expected["fed_keys"]
    kept_back = set(dict(leaves(examples[0]))) - set(fed)
    assert kept_back == {*expected["passthrough_keys"], *expected["sparse_keys"]}


def test_prefetching_is_parallel_ordered_and_bounded():
    started, together = [], threading.Barrier(3, timeout=30)

    def make(number):
        started.append(number)
        if number < 3:
            together.wait()
        time.sleep(0.01 * (number % 3 == 0))
        return number * 2

    for number, result in prefetched(make, range(20), threads=3, ahead=4):
        assert result == number * 2
        assert max(started) <= number + 4
    assert len(started) == 20


def test_the_wait_for_input_is_logged():
    folder = train("task=line", "batch.micro=8", "task.pause_seconds=0.01", "train.steps=8")
    assert 0 < column(folder, "input_wait_share")[-1] <= 1


def test_skip_enqueue_compiles_and_feeds_nothing(monkeypatch):
    monkeypatch.delattr(XlaRunner, "place")
    folder = train("task=line", "infeed.skip_enqueue=true")
    assert (folder.status().state, folder.status().steps_done) == ("finished", 0)
    assert "compiled the train step" in folder.log_file.read_text()


def test_benchmark_only_uses_no_device(monkeypatch):
    monkeypatch.delattr(XlaRunner, "place")
    folder = train("task=line", "infeed.benchmark_only=true", "train.steps=20")
    assert folder.status().metrics["input_examples_per_second"] > 0
    assert "compiled" not in folder.log_file.read_text()
