"""From the lines of a file to problems: MIOpenDriver commands, database keys, or overrides."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from launcher.errors import InputError
from launcher.tuning.problems import BatchNorm, Convolution, Problem, Training
from launcher.tuning.problems.convolution import TYPES
from launcher.tuning.problems.kernel import PRECISIONS

DRIVER = re.compile(r"(?:.*?[\s/\\:\"])?MIOpenDriver[\w.]*(?:\s+|$)", re.IGNORECASE)
COMMANDS = (*TYPES, "bnorm", "bnormfp16")


@dataclass(frozen=True)
class LineReader:
    plan: Callable[[Sequence[str]], Sequence[Training]]  # a line of overrides may be a sweep
    kind: str | None = None  # the only one that is wanted
    batches: Sequence[int] = ()  # in place of each line's own
    command: str | None = None  # a convolution's, whose precision replaces each line's

    def read_all(self, lines: Iterable[str], source: object, bad: list[str]) -> Iterator[Problem]:
        """A bad line is named in `bad`, and the rest are read."""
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
