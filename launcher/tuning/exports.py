"""Writing the find, performance and kernel databases, and reading the last.

They have MIOpen's formats. Their solvers are ours, so MIOpen cannot use them.
"""

import dataclasses
import hashlib
import json
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Table

from launcher.errors import InputError, refuse_newer_format
from launcher.experiment.files import replacing_file
from launcher.tuning.environment import Environment
from launcher.tuning.problems import Convolution, Problem, stored_problem
from launcher.tuning.problems.convolution import TYPES
from launcher.tuning.sessions import all_sessions
from launcher.tuning.solvers import SOLVERS, Params, as_overrides
from launcher.tuning.tables import config, kernel

FOLDER = Path("tuna_1.0.0")
FORMAT_VERSION = 1  # SQLite's user_version
MAX_SOLVERS_PER_KEY = 4
DIRECTION_NAMES = {"F": "Fwd", "B": "BwdData", "W": "BwdWeights"}


@dataclass(frozen=True)
class Measured:
    problem: Problem
    solver: str
    params: Params
    time: float
    workspace: int
    kernel: str | None
    environment: Environment


def measurements(connection: Connection, table: Table, conditions: Sequence[Any]) -> list[Measured]:
    """The timed rows of `result` or `golden`, fastest first, and only each solver's newest."""
    rows = sa.select(table, config.c.kind, config.c.fields).join(config)
    rows = rows.where(table.c.time.is_not(None), *conditions).order_by(table.c.updated)
    sessions, newest = all_sessions(connection), {}
    for row in connection.execute(rows):
        problem, environment = (
            stored_problem(row.kind, row.fields),
            sessions[row.session].environment,
        )
        own = Measured(
            problem, row.solver, row.params, row.time, row.workspace, row.kernel, environment
        )
        newest[problem.key or row.config, row.solver] = own
    return sorted(newest.values(), key=lambda each: (each.time, each.solver))


def file_stem(arch: str, num_cu: int | None) -> str:
    if num_cu is None:
        return arch
    return f"{arch}_{num_cu}" if num_cu <= 64 else f"{arch}{num_cu:x}"


def _by_key(measured: Iterable[Measured]) -> dict[str, list[Measured]]:
    found = defaultdict(list)
    for each in measured:
        if key := each.problem.key:
            found[key].append(each)
    if not found:
        raise InputError("no convolution with a key has a time there; use --perf_db for layouts")
    return dict(sorted(found.items()))


def write_find_db(file: Path, measured: Iterable[Measured]) -> None:
    def entry(each: Measured) -> str:
        assert isinstance(each.problem, Convolution)
        way, family = DIRECTION_NAMES[each.problem.direction], SOLVERS[each.solver].algorithm
        return f"{each.solver}:{each.time},{each.workspace},miopenConvolution{way}Algo{family}"

    lines = [
        f"{key}={';'.join(map(entry, own[:MAX_SOLVERS_PER_KEY]))}\n"
        for key, own in _by_key(measured).items()
    ]
    with _replacing(file) as scratch:
        scratch.write_text("".join(lines))


def write_perf_db(file: Path, measured: Sequence[Measured]) -> None:
    """Write MIOpen's two tables, and `layouts` for training configs."""
    numbers: dict[str, int] = {}
    configs, tuned, layouts = (list[tuple[Any, ...]]() for _ in range(3))
    for each in measured:
        problem, params = each.problem, as_overrides(each.params)
        if problem.kind == "training":
            layouts.append((problem.line, each.solver, params, each.time))
        elif isinstance(problem, Convolution) and problem.key and params:
            if problem.key not in numbers:
                numbers[problem.key] = len(numbers) + 1
                configs.append((len(numbers), *perf_config_row(problem).values()))
            tuned.append((len(tuned) + 1, each.solver, numbers[problem.key], params))
    if not (tuned or layouts):
        raise InputError("no tunable solver has a time there; load its jobs and run them")
    columns = ", ".join(perf_config_row(Convolution("conv", 1)))
    tables = {
        f"config (id INTEGER PRIMARY KEY, {columns}, UNIQUE ({columns}))": configs,
        "perf_db (id INTEGER PRIMARY KEY, solver, config, params, UNIQUE (solver, config))": tuned,
        "layouts (config, solver, overrides, time)": layouts,
    }
    _write_sqlite(file, tables)


def perf_config_row(problem: Convolution) -> dict[str, Any]:
    (read, *sizes), (written, *_) = problem.sides()
    depth, height, width = [1, *sizes][-3:]
    row: dict[str, Any] = {"layout": problem.in_layout, "data_type": TYPES[problem.cmd]}
    row |= {"direction": problem.direction, "spatial_dim": problem.spatial_dim}
    row |= {"in_channels": read, "in_h": height, "in_w": width, "in_d": depth}
    row |= {f"fil_{axis}": problem.fields[f"fil_{axis}"] for axis in "hwd"}
    row |= {"out_channels": written, "batchsize": problem.batchsize}
    names = (f"{name}_{axis}" for name in ("pad", "conv_stride", "dilation") for axis in "hwd")
    row |= {name: problem.fields[name] for name in names}
    return row | {"bias": 0, "group_count": problem.group_count}


def write_kern_db(file: Path, measured: Iterable[Measured], connection: Connection) -> None:
    """Write the fastest solver's program for each key, with the environment that made it."""
    rows = []
    for key, (best, *_) in _by_key(measured).items():
        if blob := connection.scalar(sa.select(kernel.c.blob).where(kernel.c.hash == best.kernel)):
            names = kernel_names(key, best.solver, best.params, best.environment)
            made_in = json.dumps(dataclasses.asdict(best.environment))
            rows.append((None, *names, blob, best.kernel, len(zlib.decompress(blob)), made_in))
    columns = "kernel_name, kernel_args, kernel_blob, kernel_hash, uncompressed_size, environment"
    unique = "UNIQUE (kernel_name, kernel_args)"
    _write_sqlite(file, {f"kern_db (id INTEGER PRIMARY KEY, {columns}, {unique})": rows})


def kernel_names(key: str, solver: str, params: Params, made_in: Environment) -> tuple[str, str]:
    return f"{solver}.o", " ".join([key, *as_overrides(params).split(), f"-mcpu={made_in.arch}"])


def _write_sqlite(file: Path, tables: Mapping[str, Sequence[Sequence[Any]]]) -> None:
    with _replacing(file) as scratch, closing(sqlite3.connect(scratch)) as written, written:
        written.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        for definition, rows in tables.items():
            written.execute(f"CREATE TABLE {definition}")
            if rows:
                places = ", ".join("?" * len(rows[0]))
                written.executemany(f"INSERT INTO {definition.split()[0]} VALUES ({places})", rows)


@contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(file) as scratch:
            yield scratch
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"{file}: cannot be written ({error}); go to another folder") from None


class KernelDatabase:
    """Exported compiled programs. Loading one runs code from the file, so it is opt-in."""

    def __init__(self, file: Path, environment: Environment) -> None:
        self._environment, self._programs = environment, {}
        columns = "kernel_name, kernel_args, kernel_blob, kernel_hash, environment"
        try:
            with closing(
                sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)
            ) as stored:
                (version,) = stored.execute("PRAGMA user_version").fetchone()
                refuse_newer_format(file, version, FORMAT_VERSION)
                rows = stored.execute(f"SELECT {columns} FROM kern_db").fetchall()
        except sqlite3.Error as error:
            raise InputError(f"{file}: {error}; name a file from export-db --kern_db") from None
        for name, arguments, blob, digest, made_in in rows:
            if differences := [*Environment(**json.loads(made_in)).differences_from(environment)]:
                raise InputError(f"{file}: is for another session, whose {differences[0]}")
            if hashlib.sha256(blob).hexdigest() != digest:
                raise InputError(f"{file}: {name} for {arguments} is damaged; export it again")
            self._programs[name, arguments] = blob

    def program(self, problem: Problem, solver: str, params: Params) -> bytes | None:
        names = kernel_names(problem.key or "", solver, params, self._environment)
        return self._programs.get(names)
