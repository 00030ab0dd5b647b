"""A convolution in one direction, with MIOpenDriver's fields and defaults."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from launcher.errors import InputError, refuse
from launcher.tuning.problems.kernel import Kernel

# Forward, and the gradients of the data and of the weights, as bits of -F.
DIRECTIONS = {1: "F", 2: "B", 4: "W"}
TYPES = {"conv": "FP32", "convfp16": "FP16", "convbfp16": "BF16", "convint8": "INT8"}
LAYOUTS = {2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
LAYOUT_FIELDS = ("in_layout", "fil_layout", "out_layout")
NO_DEPTH = {"in_d": 1, "fil_d": 1} | dict.fromkeys(
    ["pad_d", "conv_stride_d", "dilation_d", "trans_output_pad_d"], 0
)

_SIZES, _WINDOW = r"(\d+(?:-\d+){2,3})", r"(\d+(?:X\d+){1,2})"
KEY = re.compile(
    rf"{_SIZES}-{_WINDOW}-{_SIZES}-(\d+)-{_WINDOW}-{_WINDOW}-{_WINDOW}-\d+-(\w+)(?:-\8-\8)?"
    rf"-({'|'.join(TYPES.values())})-([FBW])(?:_G(\d+))?"
)

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Convolution(Kernel):
    kind: ClassVar = "convolution"
    STEM: ClassVar = "conv"
    SHORT_FLAGS: ClassVar = {
        **{"-n": "batchsize", "-c": "in_channels", "-k": "out_channels", "-g": "group_count"},
        **{"-H": "in_h", "-W": "in_w", "-!": "in_d", "-y": "fil_h", "-x": "fil_w", "-@": "fil_d"},
        **{"-p": "pad_h", "-q": "pad_w", "-$": "pad_d", "-m": "mode", "-z": "pad_mode"},
        **{"-u": "conv_stride_h", "-v": "conv_stride_w", "-#": "conv_stride_d", "-F": "forw"},
        **{"-l": "dilation_h", "-j": "dilation_w", "-^": "dilation_d", "-_": "spatial_dim"},
        **{"-Y": "trans_output_pad_h", "-X": "trans_output_pad_w", "-%": "trans_output_pad_d"},
        **{"-I": "in_layout", "-f": "fil_layout", "-O": "out_layout"},
    }
    IGNORED_FLAGS: ClassVar = (
        *("-i", "--iter", "-V", "--verify", "-t", "--time", "-w", "--wall", "-s", "--search"),
        *("-b", "--bias", "-S", "--solution", "-Z", "--tensor_vect"),
    )

    batchsize: int = 100
    spatial_dim: int = 2
    pad_h: int = 0
    pad_w: int = 0
    pad_d: int = 0
    conv_stride_h: int = 1
    conv_stride_w: int = 1
    conv_stride_d: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    dilation_d: int = 1
    group_count: int = 1
    mode: str = "conv"
    pad_mode: str = "default"
    trans_output_pad_h: int = 0
    trans_output_pad_w: int = 0
    trans_output_pad_d: int = 0
    out_layout: str = "NCHW"
    in_layout: str = "NCHW"
    fil_layout: str = "NCHW"
    in_d: int = 32
    in_h: int = 32
    in_w: int = 32
    fil_d: int = 3
    fil_h: int = 3
    fil_w: int = 3
    in_channels: int = 3
    out_channels: int = 32

    @classmethod
    def of(cls, cmd: str, given: dict[str, Any]) -> list[Self]:
        """A convolution for each direction that -F asks for."""
        given = {name: _in_proper_case(name, value) for name, value in given.items()}
        mask, dimensions = given.pop("forw", 0), given.get("spatial_dim", 2)
        if mask > sum(DIRECTIONS):
            raise InputError(f"--forw {mask}: should be a sum of 1, 2 and 4, or 0 for all three")
        if dimensions not in LAYOUTS:
            raise InputError(f"--spatial_dim {dimensions}: should be 2 or 3")
        layouts = {given[name] for name in LAYOUT_FIELDS if name in given}
        if len(layouts) > 1:
            raise InputError(f"the layouts {' and '.join(sorted(layouts))} differ; give one")
        given |= dict.fromkeys(LAYOUT_FIELDS, layouts.pop() if layouts else LAYOUTS[dimensions][0])
        given |= NO_DEPTH if dimensions == 2 else {}
        each = [cls(cmd, bit, **given) for bit in DIRECTIONS if bit & mask or not mask]
        refuse(each[0]._problems())
        return each

    @classmethod
    def from_key(cls, key: str) -> Self:
        if not (found := KEY.fullmatch(key.upper())):
            example = "3-227-227-11x11-64-55-55-512-0x0-4x4-1x1-0-NCHW-FP32-F"
            raise InputError(f"{key[:80]}: is no database key, such as {example}")
        first, window, second, batch, pads, strides, dilations, layout, kind, way, groups = (
            found.groups("1")
        )
        read, written = (x.split("-") for x in ((first, second) if way == "F" else (second, first)))
        axes = "dhw"[-len(window.split("X")) :]
        words = ["-n", batch, "-c", read[0], "-k", written[0], "-g", groups, "-I", layout]
        words += ["-_", str(len(axes)), "-F", str(2 ** "FBW".index(way))]
        by_axis = {"fil": window, "pad": pads, "conv_stride": strides, "dilation": dilations}
        for name, values in (("in", read[1:]), *((n, x.split("X")) for n, x in by_axis.items())):
            if len(values) != len(axes):
                raise InputError(f"{key}: mixes two and three dimensions; check it")
            words += (w for a, x in zip(axes, values, strict=True) for w in (f"--{name}_{a}", x))
        (problem,) = cls.of({v: k for k, v in TYPES.items()}[kind], cls.read_flags(words))
        if written[1:] != (sizes := [*map(str, problem.outputs)]):
            raise InputError(f"{key}: its output would be {'-'.join(sizes)}; check it")
        return problem

    def along(self, name: str) -> Axes:
        """A field's value for each axis, with the depth first."""
        return tuple(getattr(self, f"{name}_{axis}") for axis in "dhw"[-self.spatial_dim :])

    @property
    def direction(self) -> str:
        return DIRECTIONS[self.forw]

    @property
    def outputs(self) -> Axes:
        """The output's sizes, for one that is `plain`."""
        names = "in", "pad", "dilation", "fil", "conv_stride"
        return tuple(
            (size + 2 * pad - dilation * (window - 1) - 1) // stride + 1
            for size, pad, dilation, window, stride in zip(*map(self.along, names), strict=True)
        )

    @property
    def is_plain(self) -> bool:
        return (self.mode, self.pad_mode) == ("conv", "default")

    def plain(self) -> Self:
        """The same work, with explicit padding. A transposed convolution is another's gradient."""
        if self.is_plain:
            return self
        changes: dict[str, Any] = {"mode": "conv", "pad_mode": "default"}
        names = "in", "pad", "dilation", "fil", "conv_stride", "trans_output_pad"
        for axis in "dhw"[-self.spatial_dim :]:
            size, pad, dilation, window, stride, more = (self.fields[f"{n}_{axis}"] for n in names)
            if self.mode == "trans":
                changes[f"in_{axis}"] = (size - 1) * stride - 2 * pad + dilation * (window - 1)
                changes[f"in_{axis}"] += 1 + more
            else:
                needed = max(window - (size % stride or stride), 0)
                changes[f"pad_{axis}"] = needed // 2 if self.pad_mode == "same" else 0
        if self.mode == "trans":
            changes |= {"in_channels": self.out_channels, "out_channels": self.in_channels}
            changes["forw"] = {1: 2, 2: 1, 4: 4}[self.forw]
        return dataclasses.replace(self, **changes)

    def sides(self) -> list[Axes]:
        """The channels and sizes of what is read and what is written, as a key orders them."""
        sides = [(self.in_channels, *self.along("in")), (self.out_channels, *self.outputs)]
        return sides if self.direction == "F" else sides[::-1]

    @property
    def key(self) -> str | None:
        if not self.is_plain:
            return None  # a key could not tell it from a plain one
        first, second = self.sides()
        window, *steps = (
            "x".join(map(str, self.along(name)))
            for name in ("fil", "pad", "conv_stride", "dilation")
        )
        layouts = [self.in_layout] * (1 if self.in_layout.startswith("NC") else 3)
        words = *first, window, *second, self.batchsize, *steps, 0, *layouts, TYPES[self.cmd]
        groups = f"_g{self.group_count}" if self.group_count > 1 else ""
        return f"{'-'.join(map(str, words))}-{self.direction}{groups}"

    def _in_line_order(self) -> list[str]:
        return [*list(self.fields)[2:], "forw"]

    def _problems(self) -> Iterator[str]:
        axes, groups = "dhw"[-self.spatial_dim :], self.group_count
        sizes = (f"{name}_{a}" for name in ("in", "fil", "conv_stride", "dilation") for a in axes)
        refuse(
            [
                *self._zeros_among("batchsize", "in_channels", "out_channels", "group_count"),
                *self._zeros_among(*sizes),
                *self._outside("mode", "conv", "trans"),
                *self._outside("pad_mode", "default", "same", "valid"),
                *self._outside("in_layout", *LAYOUTS[self.spatial_dim]),
            ]
        )
        if self.in_channels % groups or self.out_channels % groups:
            channels = f"{self.in_channels} and {self.out_channels}"
            yield f"--group_count {groups}: does not divide the channels, {channels}; change one"
        plain = self.plain()
        if min(*plain.outputs, *plain.along("in")) < 1:
            yield "the filter leaves no output; make it smaller, or change the padding"
        elif self.mode == "trans" and plain.outputs != self.along("in"):
            yield "--trans_output_pad: is not below the stride; lower it"


def _in_proper_case(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return value.upper() if name in LAYOUT_FIELDS else value.lower()
