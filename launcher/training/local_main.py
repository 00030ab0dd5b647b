"""A local worker's main program. It serves the launcher's socket, and dies when that closes."""

import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

from launcher.clusters.requests import Request
from launcher.clusters.signals import PAUSE_SIGNAL, WARNING_SIGNALS
from launcher.peers import Peers
from launcher.peers.sockets import SocketPeers
from launcher.training.allocator import keep_freed_memory
from launcher.training.worker import Worker


def _listen(connection: Connection, requests: "queue.Queue[Request]") -> None:
    try:
        while True:
            requests.put(connection.recv())
    except (EOFError, OSError):
        # The launcher is done with us, or was killed. Files are safe to leave at any moment.
        os._exit(0)


def main() -> None:
    keep_freed_memory()
    rank, size, *descriptors = map(int, sys.argv[1:])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)  # or a child could hide our death
    connection: Connection = Connection(descriptors[0])
    links: list[Connection] = [Connection(descriptor) for descriptor in descriptors[1:]]
    requests: queue.Queue[Request] = queue.Queue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()

    half = len(links) // 2
    worker = Worker(SocketPeers(rank, size, links[:half], links[half:]) if links else Peers())
    signal.signal(PAUSE_SIGNAL, lambda number, frame: worker.note_signal(number))
    for number in WARNING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [PAUSE_SIGNAL, *WARNING_SIGNALS])
    while True:
        reply = worker.serve(requests.get())
        sys.stdout.flush()
        connection.send(reply)


if __name__ == "__main__":
    main()
