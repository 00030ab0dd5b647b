"""How the hosts of a job find each other: through its folder, which they all see."""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from pathlib import Path

from launcher.errors import RunError
from launcher.experiment.files import write_atomically
from launcher.experiment.jobs import Job
from launcher.experiment.mounts import is_listed, read_shared
from launcher.workers.process_group import LOOPBACK, own_address

# Another host may still be pulling its image, or running the set-up lines.
MAX_WAIT_SECONDS = 1800
POLL_SECONDS = 0.2


class Rendezvous:
    """The leader's side. Hosts prove themselves with a key that only this user can read."""

    def __init__(self, job: Job) -> None:
        self._job, self._key = job, secrets.token_bytes(32)
        addresses = [_address_file(job, rank) for rank in range(1, job.array.resources.hosts)]
        for _ in _waiting(job):
            if all(map(is_listed, addresses)):
                break
        is_one_machine = all(read_shared(file).decode() == own_address() for file in addresses)
        self._server = socket.create_server((LOOPBACK if is_one_machine else "", 0), backlog=4096)
        self._server.settimeout(POLL_SECONDS)
        host = LOOPBACK if is_one_machine else own_address()
        leader_file = _leader_file(job)
        text = json.dumps([host, self._server.getsockname()[1], self._key.hex()])
        write_atomically(leader_file, text, mode=0o600)
        try:
            self.links = self.admit()
        finally:
            for file in [leader_file, *addresses]:
                file.unlink(missing_ok=True)

    def admit(self) -> list[Connection]:
        """One new connection from each other host, by rank."""
        links: dict[int, Connection] = {}
        for _ in _waiting(self._job, pause=0):
            with suppress(OSError, EOFError, AuthenticationError):
                link = _without_delay(Connection(self._server.accept()[0].detach()))
                deliver_challenge(link, self._key)
                answer_challenge(link, self._key)
                links[link.recv()] = link
            if len(links) == self._job.array.resources.hosts - 1:
                break
        return [links[rank] for rank in sorted(links)]


def join_rendezvous(job: Job, rank: int) -> tuple[Connection, Callable[[], Connection]]:
    """Another host's side. Return its connection to the leader, and a way to make more."""

    def connect() -> Connection:
        link = _without_delay(Client((host, port), authkey=bytes.fromhex(key)))
        link.send(rank)
        return link

    write_atomically(_address_file(job, rank), own_address())
    for _ in _waiting(job):
        with suppress(OSError, EOFError, AuthenticationError):  # as with an earlier start's
            host, port, key = json.loads(read_shared(_leader_file(job)))
            first = connect()
            break
    return first, connect


def _address_file(job: Job, rank: int) -> Path:
    return job.folder / f"host-{rank}"


def _leader_file(job: Job) -> Path:
    return job.folder / "leader"


def _without_delay(link: Connection) -> Connection:
    # The hosts agree on small things at every step, and TCP would hold those back.
    with socket.socket(fileno=os.dup(link.fileno())) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _waiting(job: Job, pause: float = POLL_SECONDS) -> Iterator[None]:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while time.monotonic() < deadline:
        yield
        if job.exit_status():
            raise RunError("another host of this job has failed")
        time.sleep(pause)
    raise RunError(f"the job's hosts did not all arrive in {MAX_WAIT_SECONDS // 60} minutes")
