"""Which host builds which rows of a micro step, and which device they go to."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from launcher.config.fields import invalid
from launcher.config.hardware import Assignment
from launcher.trainer.config.layout import InfeedKind


@dataclass(frozen=True)
class Enqueue:
    producer: int
    host: int
    ordinal: int
    rows: tuple[int, int]  # start and stop, among the rows that the producer builds


@dataclass(frozen=True)
class InfeedPlan:
    """Who builds and who gets each row of a micro step.

    The global batch is the producers' rows in host order, for one micro step after another. For a
    stream the producers take turns row by row, so that each always reads the same shards.
    """

    kind: InfeedKind
    enqueues: Sequence[Enqueue]
    rows_per_producer: int
    block_rows: int  # what a device holds; a shorter block is padded to this
    is_interleaved: bool = False

    @property
    def producers(self) -> list[int]:
        return sorted({enqueue.producer for enqueue in self.enqueues})

    @property
    def blocks_per_producer(self) -> int:
        return len(self.enqueues) // len(self.producers)

    def places(self, producer: int) -> range:
        """The positions of a producer's rows within a micro step."""
        turn, count = self.producers.index(producer), len(self.producers)
        if self.is_interleaved:
            return range(turn, count * self.rows_per_producer, count)
        return range(turn * self.rows_per_producer, (turn + 1) * self.rows_per_producer)

    def places_by_replica(self, assignment: Assignment) -> list[int]:
        """The place of each row as the devices return them: by replica, then by device."""
        sent = {(each.host, each.ordinal): each for each in self.enqueues}
        arrivals = (sent[device] for replica in assignment for device in replica if device in sent)
        return [p for each in arrivals for p in self.places(each.producer)[slice(*each.rows)]]


def plan_infeed(
    kind: InfeedKind, assignment: Assignment, hosts: int, micro: int, evaluating: bool = False
) -> InfeedPlan:
    """The infeed of a layout that `check_infeed` has passed."""
    cores = len(assignment[0])
    if kind == "per_core":
        receivers, block = (
            sorted(core for replica in assignment for core in replica),
            micro // cores,
        )
    elif kind == "partitioned":
        receivers, block = list(assignment[0]), math.ceil(micro / cores)
    else:
        receivers, block = [replica[0] for replica in assignment], micro

    if kind in ("per_host", "per_core"):
        shares = {host: [core for core in receivers if core[0] == host] for host in range(hosts)}
    else:
        shares = {hosts - 1 if evaluating else 0: receivers}
    rows = micro * len(assignment) // len(shares)
    enqueues = [
        Enqueue(producer, *core, (min(index * block, rows), min((index + 1) * block, rows)))
        for producer, share in shares.items()
        for index, core in enumerate(share)
    ]
    return InfeedPlan(kind, enqueues, rows, block)


def check_data_shards(infeed: InfeedPlan, shards: int, global_batch: int) -> Iterator[str]:
    if shards > global_batch:
        reason = f"each step takes from every shard; use at most the global batch of {global_batch}"
        yield invalid("task.data_shards", shards, reason, "batch")
    if shards % (hosts := len(infeed.producers)):
        yield invalid(
            "task.data_shards",
            shards,
            f"each of the {hosts} hosts reads whole shards of the stream; use a host count that "
            f"divides it, infeed=single_host, or in a new run task.data_shards="
            f"{math.lcm(shards, hosts)}",
            "hardware.hosts",
        )


def check_infeed(
    kind: InfeedKind, assignment: Assignment, hosts: int, devices_per_host: int, micro: int
) -> Iterator[str]:
    replicas, cores = len(assignment), len(assignment[0])
    if idle := sorted(set(range(hosts)) - {host for replica in assignment for host, _ in replica}):
        way_out = f"batch.replicas={math.lcm(hosts, cores) // cores}"
        if kind == "partitioned":
            way_out = f"infeed=per_host, a pipeline of {hosts * devices_per_host} stages"
        yield invalid(
            "hardware.hosts",
            hosts,
            f"host {idle[0]} would have no device in use; use {way_out}, or fewer hosts",
        )
    elif kind == "partitioned" and replicas > 1:
        yield invalid(
            "infeed",
            "partitioned",
            f"feeds one replica, and batch.replicas={replicas}; use batch.replicas=1 or "
            "infeed=per_core",
            "batch.replicas",
        )
    elif kind == "per_host" and cores > devices_per_host:
        yield invalid(
            "infeed",
            "per_host",
            f"a replica has {cores} devices, more than "
            f"hardware.devices_per_host={devices_per_host}; use infeed=per_core or single_host",
            "hardware.devices_per_host",
        )
    elif kind == "per_host":
        yield from _uneven(kind, "replicas' first devices", [r[0] for r in assignment], hosts)
    elif kind == "per_core" and cores == 1:
        yield invalid(
            "infeed",
            "per_core",
            "cuts a micro batch across a replica's devices, and a replica has 1; use "
            "infeed=per_host, or execution_mode=pipeline with several stages",
        )
    elif kind == "per_core":
        yield from _uneven(kind, "devices in use", [c for r in assignment for c in r], hosts)
        if micro % cores:
            yield invalid(
                "batch.micro",
                micro,
                f"infeed=per_core cannot cut it evenly across {cores} devices; use "
                f"batch.micro={math.ceil(micro / cores) * cores}",
            )


def _uneven(kind: str, what: str, cores: list[tuple[int, int]], hosts: int) -> Iterator[str]:
    tally = Counter(host for host, _ in cores)
    counts = [tally[host] for host in range(hosts)]
    if len(set(counts)) > 1:
        yield invalid(
            "infeed",
            kind,
            f"every host builds as many rows, but they hold {counts} of the {what}; make "
            f"batch.replicas a multiple of {hosts} and spread them evenly, or use "
            "infeed=single_host",
        )
