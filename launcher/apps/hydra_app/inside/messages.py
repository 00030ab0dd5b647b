"""What the launcher and a running app say to each other."""

import os
import socket
import struct
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from launcher.config.values import Values

# Either variable makes Hydra's scan for plugins load the hook. The first has the address to serve
# at, and the second the folder of the run to carry out.
SERVE_VARIABLE, RUN_VARIABLE = "LAUNCHER_HYDRA_SERVE", "LAUNCHER_HYDRA_RUN"
# A private folder in which runs leave their `JobReturn` for the plugin.
RETURNS_VARIABLE = "LAUNCHER_HYDRA_RETURNS"
# The last argument of each start. A Hydra without our plugin refuses it, and so trains nothing.
MARKER = "hydra/launcher=accel"
# In a run's folder: Hydra's output folder, and what the app's function has returned.
OUTPUT_FOLDER, RETURNED_FILE = "hydra", "returned.json"


@dataclass(frozen=True)
class Compose:
    """Compose and check one point. The answer is a `Composed`."""

    overrides: list[str]
    unchecked: list[str]
    late_variables: list[str]  # those that only the run will have, beside the usual ones
    secrets: dict[str, str] = field(repr=False)


@dataclass
class Composed:
    config: Values = field(default_factory=dict)
    # Problems by key. The app may mean them, so `unchecked` lets them pass.
    doubts: list[tuple[str, str]] = field(default_factory=list)
    interpolations: dict[str, str] = field(default_factory=dict)  # of the keys that were resolved
    times: dict[str, str] = field(default_factory=dict)  # ${now:...} by its pattern
    drawn: Values = field(default_factory=dict)  # by key, from resolvers that never repeat
    secret_variables: list[str] = field(default_factory=list)
    choices: dict[str, str] = field(default_factory=dict)
    config_dirs: list[str] = field(default_factory=list)
    reads_job_number: bool = False
    sweeper: Values = field(default_factory=dict)


@dataclass(frozen=True)
class ReadSweeper:
    """The answer is `hydra.sweeper` as plain values, and whether `hydra.mode` is MULTIRUN."""

    overrides: list[str]


@dataclass(frozen=True)
class ListOptions:
    """The answer is the options of a config group, or None if there is no such group."""

    group: str


@dataclass(frozen=True)
class Fork:
    """Start a run in a copy of the app. The descriptor of its log follows this message.

    The answer is a `Refusal`, or else the process's id and later its exit status.
    """

    overrides: list[str]
    environment: dict[str, str] = field(repr=False)
    mark: int
    process_group: int
    cores: set[int]
    trees: Any  # of a local snapshot, from which further imports are to come


@dataclass(frozen=True)
class Refusal:
    reason: str
    is_final: bool  # another start of the app would be refused too


def new_address() -> str:
    """A name for a socket in Linux's abstract namespace, which leaves no file behind."""
    return f"accel-launcher-{os.urandom(12).hex()}"


def listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{address}")
    listener.listen(1024)
    return listener


def connect(address: str) -> Connection:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(f"\0{address}")
        return own_connection(link)


def own_connection(link: socket.socket) -> Connection:
    """Such a socket has no permissions, so each side checks that the other is the same user."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    if struct.unpack("3i", credentials)[1] != os.geteuid():
        raise ConnectionRefusedError("the other side is another user")
    return Connection(link.detach())
