"""The database's tables as they are now. `migrations/` has how each version leads to the next."""

import sqlalchemy as sa
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, Table, Text

metadata = sa.MetaData()


def _id() -> Column[int]:
    return Column("id", Integer, primary_key=True)


def _part_of_key(name: str) -> Column[int]:
    return Column(name, Integer, sa.ForeignKey(f"{name}.id"), primary_key=True)


def _versioned(name: str) -> Table:
    columns = Column("name", Text, nullable=False), Column("version", Text, nullable=False)
    return Table(name, metadata, _id(), *columns, sa.UniqueConstraint("name", "version"))


def _measurement() -> list[Column]:
    return [
        Column("params", JSON, nullable=False),
        Column("time", Double),  # in milliseconds; null if it ran out of memory
        Column("workspace", BigInteger),
        Column("kernel", Text, sa.ForeignKey("kernel.hash")),
        Column("updated", Double, nullable=False),
    ]


config = Table(
    "config",
    metadata,
    _id(),
    Column("digest", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("precision", Text, nullable=False),
    Column("fields", JSON, nullable=False),
)
tag = Table(
    "tag",
    metadata,
    Column("name", Text, primary_key=True),
    _part_of_key("config"),
    Column("recurrent", Boolean, nullable=False),
)
framework, model = _versioned("framework"), _versioned("model")
benchmark = Table(
    "benchmark",
    metadata,
    *map(_part_of_key, ("framework", "model", "config")),
    Column("batchsize", Integer, primary_key=True),
    Column("gpu_count", Integer, primary_key=True),
)
session = Table(
    "session",
    metadata,
    _id(),
    Column("digest", Text, nullable=False, unique=True),
    Column("label", Text, nullable=False),
    Column("environment", JSON, nullable=False),
)
job = Table(
    "job",
    metadata,
    *map(_part_of_key, ("session", "config")),
    Column("solver", Text, primary_key=True),
    Column("label", Text, nullable=False),
    Column("goal", Text, nullable=False),  # compile, find or perf
    Column("state", Text, nullable=False),  # new, running, compiled, evaluated or errored
    Column("attempts", Integer, nullable=False),
    Column("claim", Text, index=True),  # whoever knows it owns the job
    Column("expires", Double),
    Column("worker", Text),
    Column("message", Text),
    sa.Index("ix_job_queue", "session", "state", "attempts", "config"),
)
kernel = Table(
    "kernel",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("blob", LargeBinary, nullable=False),
)
result = Table(
    "result",
    metadata,
    *map(_part_of_key, ("session", "config")),
    Column("solver", Text, primary_key=True),
    *_measurement(),
)
golden = Table(
    "golden",
    metadata,
    Column("version", Integer, primary_key=True),
    _part_of_key("config"),
    Column("solver", Text, primary_key=True),
    Column("arch", Text, primary_key=True),
    Column("num_cu", Integer, primary_key=True),
    Column("session", Integer, sa.ForeignKey("session.id"), nullable=False),
    *_measurement(),
)
