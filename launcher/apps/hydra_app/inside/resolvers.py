"""Watching an app's resolvers, to learn which values cannot be settled at the launch."""

import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import omegaconf.base
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from launcher.config.best import stand_in
from launcher.config.secrets import OWN_PREFIX, is_secret_name

# Each process of a run has its own value of these.
OF_THE_RUN = re.compile(
    r"((LOCAL|NODE|GROUP)_)?(RANK|WORLD_SIZE)|HOSTNAME|TMPDIR|OMP_NUM_THREADS|CUDA_VISIBLE_DEVICES"
    r"|(LAUNCHER|MASTER|SLURM|OMPI|PMI|PET|TORCHELASTIC|JOB|PBS|LSB)_.*"
)
# Of ${hydra:...}, these say what was launched and from where. The rest say where it runs.
SETTLED_BY_HYDRA = ("runtime.cwd", "runtime.choices", "job.name", "job.config_name")
JOB_NUMBERS = ("job.num", "job.id")
# A resolver that calls one of these gives another value at each launch ...
NEVER_REPEAT = {
    *("now", "utcnow", "today", "time", "time_ns", "strftime", "localtime", "gmtime", "ctime"),
    *("urandom", "getpid", "random", "getrandbits"),
}
# ... and with one of these, on each machine.
ASK_THE_MACHINE = {
    *("cpu_count", "sched_getaffinity", "gethostname", "uname", "device_count", "is_available"),
    *("local_device_count", "get_device_properties", "is_bf16_supported"),
}

Resolver = Callable[[Any, Any, Any, tuple[Any, ...], tuple[str, ...]], Any]


@dataclass
class Calls:
    """What the resolvers have done for one value."""

    is_late: bool = False  # only the run can resolve it
    has_stand_in: bool = False  # an error may come from a value that the run will not have
    drawn_by: list[Any] = field(default_factory=list)  # the nodes whose resolvers never repeat
    secret_variables: list[str] = field(default_factory=list)
    reads_job_number: bool = False


class ResolverWatch:
    """Tells of the resolvers' calls in `calls`, which its user replaces before each value."""

    def __init__(self) -> None:
        self.calls = Calls()
        self.times: dict[tuple[str, ...], str] = {}  # one moment for the whole launch
        self.patterns: set[tuple[str, ...]] = set()  # of the times that this point uses
        self._cache: dict[str, Any] = defaultdict(dict, now=self.times)
        self.has_our_best = True
        self._kinds: dict[tuple[str, tuple[str, ...]], Calls] = {}
        self._never_repeating: set[str] = set()
        self._late_variables: Collection[str] = ()
        self._parse = functools.cache(omegaconf.base.parse)  # most of the time of resolving

    @contextmanager
    def watching(self, config: DictConfig, late_variables: Collection[str]) -> Iterator[None]:
        table, parse = BaseContainer._resolvers, omegaconf.base.parse
        before, self._late_variables, self._config = dict(table), late_variables, config
        self.patterns = set()
        for name in self._never_repeating:  # each point draws its own
            self._cache.pop(name, None)
        config._metadata.resolver_cache = self._cache
        table.update({name: functools.partial(self._call, name, x) for name, x in before.items()})
        # Only for this block, since the app may yet register a resolver of this name.
        self.has_our_best = "best" not in before
        table.setdefault("best", lambda _, __, ___, values, texts: stand_in(*values))
        omegaconf.base.parse = self._parse
        HydraConfig.instance().cfg = config  # type: ignore[assignment]
        try:
            yield
        finally:
            table.pop("best")
            table.update(before)
            omegaconf.base.parse = parse
            HydraConfig.instance().cfg = None
            config._metadata.resolver_cache = defaultdict(dict)

    def settled_text(self, resolver: str, argument: str) -> str | None:
        """What `oc.env` or `hydra` gives here and now, unless it is for the run to say."""
        if resolver == "hydra":
            value = self._of_hydra(argument) if argument.startswith(SETTLED_BY_HYDRA) else None
            return value if isinstance(value, str) else None
        self._note_variable(argument, calls := Calls())
        return None if calls.is_late else os.environ.get(argument)

    def _call(self, name: str, resolver: Resolver, *arguments: Any) -> Any:
        values, texts = arguments[3:]
        if name == "hydra":
            return self._of_hydra(str(values[0]))
        if name == "oc.env":
            self._note_variable(str(values[0]), self.calls)
        elif name == "now" or name.startswith("hydra_"):
            self.calls.is_late = True
            self.patterns.update([texts] if name == "now" else ())
        elif not name.startswith("oc."):
            return self._call_users(name, resolver, arguments)
        return resolver(*arguments)

    def _of_hydra(self, path: str) -> Any:
        if path.startswith(SETTLED_BY_HYDRA):
            return OmegaConf.select(self._config.hydra, path)
        self.calls.is_late = True
        self.calls.reads_job_number |= path in JOB_NUMBERS
        node: Any = self._config.hydra
        for name in path.split("."):
            if isinstance(content := node._value(), dict) and (node := content.get(name)) is None:
                raise KeyError(f"Hydra has no {path}")
        return 0 if path in JOB_NUMBERS else path

    def _note_variable(self, name: str, calls: Calls) -> None:
        if is_secret_name(name) or name.startswith(OWN_PREFIX):
            calls.is_late = True
            calls.secret_variables += [name] * (name in os.environ)
        elif OF_THE_RUN.fullmatch(name) or name in self._late_variables:
            calls.is_late = calls.has_stand_in = True

    def _call_users(self, name: str, resolver: Resolver, arguments: Any) -> Any:
        """The first call of each kind is traced. A resolver's cache would hide the later ones."""
        node, key = arguments[2], (name, arguments[4])
        try:
            if key in self._kinds:
                return resolver(*arguments)
            self._kinds[key] = kind = Calls()
            sys.setprofile(functools.partial(self._trace, kind))
            try:
                value = resolver(*arguments)
            finally:
                sys.setprofile(None)
            if isinstance(value, str | int | float) and repr(value) != repr(resolver(*arguments)):
                kind.drawn_by.append(None)
            return value
        finally:
            kind = self._kinds[key]
            self.calls.is_late |= kind.is_late
            self.calls.has_stand_in |= kind.has_stand_in
            if kind.drawn_by:
                self._never_repeating.add(name)
                self.calls.drawn_by.append(node)

    def _trace(self, kind: Calls, frame: FrameType, event: str, function: Any) -> None:
        if event not in ("call", "c_call") or _is_importing_or_logging(frame):
            return
        name = function.__name__ if event == "c_call" else frame.f_code.co_name
        if event == "c_call" and name in NEVER_REPEAT:
            kind.drawn_by.append(None)
        elif name in ASK_THE_MACHINE or frame.f_code is HydraConfig.get.__code__:
            kind.is_late = kind.has_stand_in = True
        elif frame.f_code is type(os.environ).__getitem__.__code__:
            self._note_variable(str(frame.f_locals["key"]), kind)


def _is_importing_or_logging(frame: FrameType | None) -> bool:
    """Within a resolver's call. Both look at the clock and the machine, for their own ends."""
    while frame and frame.f_code is not ResolverWatch._call_users.__code__:
        if frame.f_globals.get("__name__", "").startswith(("importlib", "logging", "subprocess")):
            return True
        frame = frame.f_back
    return False
