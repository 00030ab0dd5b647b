"""Importing configs: reading them from lines, storing and tagging them, and their models."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from more_itertools import chunked
from sqlalchemy import Connection, Table

from launcher.errors import InputError, nearest
from launcher.tuning import tables
from launcher.tuning.database import ROWS_AT_ONCE, add_missing, digest_of
from launcher.tuning.problems import BatchNorm, Convolution, Problem, Training
from launcher.tuning.problems.convolution import TYPES
from launcher.tuning.problems.kernel import PRECISIONS
from launcher.tuning.tables import config, tag

DRIVER = re.compile(r"(?:.*?[\s/\\:\"])?MIOpenDriver[\w.]*(?:\s+|$)", re.IGNORECASE)
COMMANDS = (*TYPES, "bnorm", "bnormfp16")


@dataclass(frozen=True)
class Occurrence:
    """The model and framework that some configs come from: MITuna's benchmark."""

    framework: int
    model: int
    gpu_count: int
    batchsize: int | None


@dataclass
class Imported:
    new: int = 0
    tagged: int = 0
    benchmarks: int = 0
    unknown: int = 0


def import_problems(
    connection: Connection,
    problems: Iterable[Problem],
    tag_name: str | None,
    is_recurrent: bool = False,
    may_add: bool = True,
    occurrence: Occurrence | None = None,
) -> Imported:
    counts = Imported()
    for group in chunked(problems, ROWS_AT_ONCE):
        by_digest = {digest_of(problem.identity): problem for problem in reversed(group)}
        if may_add:
            rows = (_row(digest, by_digest[digest]) for digest in reversed(by_digest))
            counts.new += add_missing(connection, config, rows)
            _refresh(connection, by_digest)
        known = sa.select(config.c.id, config.c.digest).where(config.c.digest.in_(by_digest))
        found = {number: by_digest[digest] for number, digest in connection.execute(known)}
        counts.unknown += len(by_digest) - len(found)
        if tag_name:
            counts.tagged += _tag(connection, list(found), tag_name, is_recurrent)
        if occurrence:
            rows = (
                vars(occurrence) | {"config": n, "batchsize": occurrence.batchsize or x.batchsize}
                for n, x in found.items()
            )
            counts.benchmarks += add_missing(connection, tables.benchmark, rows)
    return counts


def _refresh(connection: Connection, by_digest: Mapping[str, Problem]) -> None:
    """Update each known training's paths, code and given layout from this import."""
    for digest, problem in by_digest.items():
        if problem.kind == "training":
            own = config.update().where(config.c.digest == digest)
            connection.execute(own.values(fields=problem.fields))


def _row(digest: str, problem: Problem) -> dict[str, object]:
    own = {"kind": problem.kind, "precision": problem.precision, "fields": problem.fields}
    return own | {"digest": digest}


def _tag(connection: Connection, configs: Sequence[int], name: str, is_recurrent: bool) -> int:
    rows = ({"name": name, "config": each, "recurrent": is_recurrent} for each in configs)
    added = add_missing(connection, tag, rows)
    if is_recurrent:
        own = tag.update().where(tag.c.name == name, tag.c.config.in_(configs))
        connection.execute(own.values(recurrent=True))
    return added


def tagged(connection: Connection, name: str) -> sa.ColumnElement[bool]:
    """The SQL condition for the configs with this tag."""
    known = connection.scalars(sa.select(tag.c.name).distinct()).all()
    if name not in known:
        hint = f"did you mean {nearest(name, known)}?" if known else "import some configs first"
        raise InputError(f"the tag {name} is on no config; {hint}")
    return config.c.id.in_(sa.select(tag.c.config).where(tag.c.name == name))


def registered(connection: Connection, table: Table, name: str, version: str) -> int:
    """The id of a model or a framework."""
    own = sa.select(table.c.id).where(table.c.name == name, table.c.version == version)
    if (number := connection.scalar(own)) is None:
        raise InputError(
            f"the {table.name} {name} {version} is not registered; use --add_{table.name} first"
        )
    return number


@dataclass(frozen=True)
class LineReader:
    """Turns MIOpenDriver commands, database keys and lists of overrides into problems."""

    plan: Callable[[Sequence[str]], Sequence[Training]]  # a line of overrides may be a sweep
    kind: str | None = None  # the only one that is wanted
    batches: Sequence[int] = ()  # in place of each line's own
    command: str | None = None  # a convolution's, whose precision replaces each line's

    def read_all(self, lines: Iterable[str], source: object, bad: list[str]) -> Iterator[Problem]:
        """The problems of all good lines. Each bad line adds a message to `bad`."""
        for number, line in enumerate(lines, 1):
            try:
                yield from self.read(line)
            except InputError as error:
                bad += [f"{source}, line {number}: {problem}" for problem in error.problems]

    def read(self, line: str) -> list[Problem]:
        if not (line := line.strip()) or line.startswith("#"):
            return []
        if driver := DRIVER.match(line):
            problems = self._kernels(
                _from_driver(re.sub(r"\s#.*", "", line[driver.end() :]).split())
            )
        elif re.match(r"\d+-\d", line):
            problems = self._kernels([Convolution.from_key(line.partition("=")[0].strip())])
        elif "=" in line:
            problems = self._trainings(line)
        else:
            raise InputError(
                f"{line[:60]}: is no MIOpenDriver command, database key or list of overrides; "
                "start a comment with #"
            )
        if self.kind not in (None, problems[0].kind):
            raise InputError(f"is a {problems[0].kind} config; leave out --config_type {self.kind}")
        return problems

    def _kernels(self, kernels: Sequence[Convolution | BatchNorm]) -> list[Problem]:
        first = kernels[0]
        cmd = self.command.replace("conv", first.STEM) if self.command else first.cmd
        if cmd not in COMMANDS:
            raise InputError(f"--command {self.command}: {first.cmd} has no such precision")
        if not (self.command or self.batches):
            return list(kernels)
        sizes = self.batches or [first.batchsize]
        return [dataclasses.replace(each, cmd=cmd, batchsize=n) for each in kernels for n in sizes]

    def _trainings(self, line: str) -> list[Problem]:
        try:
            words = [word for word in shlex.split(line, comments=True) if word != "launcher"]
        except ValueError as error:
            raise InputError(f"cannot be split into words ({error}); check its quotes") from None
        if self.command:
            words.append(f"precision={PRECISIONS[self.command.removeprefix('conv')]}")
        if self.batches:
            words = [x for x in words if not x.startswith(("batch.global_size=", "batch.accum"))]
            words.append(f"batch.global_size={','.join(map(str, self.batches))}")
        return list(self.plan([word for word in words if word != "-m"]))


def _from_driver(words: list[str]) -> Sequence[Convolution | BatchNorm]:
    command = words[0].lower() if words else ""
    if command not in COMMANDS:
        raise InputError(f"{command or 'MIOpenDriver'}: cannot be tuned; use {', '.join(COMMANDS)}")
    schema = Convolution if command in TYPES else BatchNorm
    return schema.of(command, schema.read_flags(words[1:]))
