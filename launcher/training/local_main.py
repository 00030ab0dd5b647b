"""A local worker's main program. It serves the launcher's socket, and dies when that closes."""

import os
import queue
import sys
import threading
from multiprocessing.connection import Connection

from launcher.clusters.requests import Request
from launcher.peers import Peers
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
    connection = Connection(int(sys.argv[1]))
    requests: queue.Queue[Request] = queue.Queue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()

    worker = Worker(Peers())
    while True:
        reply = worker.serve(requests.get())
        sys.stdout.flush()
        connection.send(reply)


if __name__ == "__main__":
    main()
