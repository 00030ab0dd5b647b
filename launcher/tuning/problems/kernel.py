"""What convolutions and batch norms share: MIOpenDriver's flags are their fields."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from launcher.errors import InputError, nearest

PRECISIONS = {"": "float32", "fp16": "float16", "bfp16": "bfloat16", "int8": "int8"}
MAX_VALUE = 2**31 - 1


@dataclass(frozen=True)
class Kernel:
    kind: ClassVar[str]
    STEM: ClassVar[str]  # of the command, which goes on with the precision
    SHORT_FLAGS: ClassVar[Mapping[str, str]]
    IGNORED_FLAGS: ClassVar[tuple[str, ...]]  # they steer the driver, and not the problem

    cmd: str
    forw: int
    batchsize: int

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**fields)

    @classmethod
    def read_flags(cls, words: list[str]) -> dict[str, Any]:
        """The fields that these flags give. The last of a repeated flag wins."""
        types = {each.name: each.type for each in dataclasses.fields(cls) if each.name != "cmd"}
        given: dict[str, Any] = {}
        for flag, value in zip(words[::2], [*words[1::2], None], strict=False):
            name = flag[2:] if flag.startswith("--") else cls.SHORT_FLAGS.get(flag)
            if name not in types and flag not in cls.IGNORED_FLAGS:
                known = [*(f"--{each}" for each in types), *cls.SHORT_FLAGS]
                raise InputError(f"{flag}: is no flag; did you mean {nearest(flag, known)}?")
            if value is None:
                raise InputError(f"{flag}: has no value; give it one")
            if name in types:
                given[name] = _whole(flag, value) if types[name] is int else value
        return given

    @property
    def fields(self) -> dict[str, Any]:
        return vars(self)

    @property
    def identity(self) -> object:
        return self.fields

    @property
    def precision(self) -> str:
        return PRECISIONS[self.cmd.removeprefix(self.STEM)]

    @property
    def key(self) -> str | None:
        """The problem's key in MIOpen's databases, if it has one."""
        return None

    @property
    def line(self) -> str:
        """The MIOpenDriver command, with every field as a long flag in MITuna's order."""
        flags = (f"--{name} {getattr(self, name)}" for name in self._in_line_order())
        return f"./bin/MIOpenDriver {self.cmd} {' '.join(flags)}"

    def _in_line_order(self) -> list[str]:
        raise NotImplementedError

    def _zeros_among(self, *names: str) -> Iterator[str]:
        return (f"--{name} 0: should be 1 or more" for name in names if not getattr(self, name))

    def _outside(self, name: str, *choices: object) -> Iterator[str]:
        if (value := getattr(self, name)) not in choices:
            yield f"--{name} {value}: should be {' or '.join(map(str, choices))}"


def _whole(flag: str, text: str) -> int:
    if not (text.isdecimal() and len(text) <= len(str(MAX_VALUE)) and int(text) <= MAX_VALUE):
        raise InputError(f"{flag} {text[:20]}: should be a whole number from 0 to {MAX_VALUE:,}")
    return int(text)
