"""A local worker's main program. It serves the launcher's socket, and dies when that closes."""

import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from launcher.workers.allocator import keep_freed_memory
from launcher.workers.keeper import keep_this_process
from launcher.workers.process_group import ProcessGroup
from launcher.workers.signals import PAUSE_SIGNAL, WARNING_SIGNALS
from launcher.workers.socket_group import SocketGroup
from launcher.workers.worker import Worker


def connect_to_parent(descriptor: int) -> Connection:
    """The socket to serve. It closes only once this process and all that it started are gone."""
    os.set_inheritable(descriptor, False)  # or a child could hide our death
    keep_this_process(hold_open=[descriptor])
    return Connection(descriptor)


def requests_from(connection: Connection) -> Iterator[Any]:
    """A thread listens all the time, so that the process ends with the socket even when busy."""

    def listen() -> None:
        try:
            while True:
                requests.put(connection.recv())
        except (EOFError, OSError):
            # The launcher is done with us, or was killed. Files are safe to leave at any moment.
            os._exit(0)

    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=listen, daemon=True).start()
    return iter(requests.get, None)


def main() -> None:
    keep_freed_memory()
    rank, size, own, *others = map(int, sys.argv[1:])
    for descriptor in others:
        os.set_inheritable(descriptor, False)
    connection = connect_to_parent(own)
    links: list[Connection] = [Connection(descriptor) for descriptor in others]
    requests = requests_from(connection)

    half = len(links) // 2
    worker = Worker(
        SocketGroup(rank, size, links[:half], links[half:]) if links else ProcessGroup()
    )
    signal.signal(PAUSE_SIGNAL, lambda number, frame: worker.note_signal(number))
    for number in WARNING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [PAUSE_SIGNAL, *WARNING_SIGNALS])
    for request in requests:
        reply = worker.serve(request)
        sys.stdout.flush()
        connection.send(reply)


if __name__ == "__main__":
    main()
