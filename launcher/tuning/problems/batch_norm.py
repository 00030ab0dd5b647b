"""A batch normalisation, with MIOpenDriver's fields and defaults."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from launcher.errors import InputError, refuse
from launcher.tuning.problems.kernel import Kernel

TRAINING, INFERENCE = 1, 2


@dataclass(frozen=True)
class BatchNorm(Kernel):
    kind: ClassVar = "batch_norm"
    STEM: ClassVar = "bnorm"
    SHORT_FLAGS: ClassVar = {
        **{"-n": "batchsize", "-c": "in_channels", "-H": "in_h", "-W": "in_w", "-D": "in_d"},
        **{"-!": "in_d", "-A": "alpha", "-B": "beta", "-m": "mode", "-F": "forw", "-b": "back"},
        "-r": "run",
    }
    # MITuna keeps --save and drops -s, and a config is to be the same one there and here.
    IGNORED_FLAGS: ClassVar = (
        *("-i", "--iter", "-V", "--verify", "-t", "--time"),
        *("-w", "--wall", "-s"),
    )

    forw: int = TRAINING
    batchsize: int = 32
    alpha: int = 1
    beta: int = 0
    back: int = 0
    mode: int = 0  # 0 normalises each activation, and 1 each channel
    run: int = 0
    in_d: int = 1
    in_h: int = 32
    in_w: int = 32
    in_channels: int = 3
    save: int = 0

    @classmethod
    def of(cls, cmd: str, given: dict[str, Any]) -> list[Self]:
        own = cls(cmd, **given | {"in_d": given.get("in_d") or 1})
        switches = (x for name in ("back", "mode", "run", "save") for x in own._outside(name, 0, 1))
        sizes = own._zeros_among("batchsize", "in_channels", "in_h", "in_w")
        refuse([*sizes, *own._outside("forw", 0, TRAINING, INFERENCE), *switches])
        if bool(own.forw) == bool(own.back):
            raise InputError(f"--forw {own.forw} --back {own.back}: exactly one should be 0")
        return [own]

    @property
    def line(self) -> str:
        return f"{super().line} --verify 1"

    def _in_line_order(self) -> list[str]:
        return ["batchsize", "alpha", "beta", "forw", *list(self.fields)[5:]]
