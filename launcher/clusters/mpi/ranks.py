"""The ranks of an MPI job. Rank 0 hands each request to all, and they serve it together.

As a main program this trains the run in a frozen folder, for `cluster=mpi`.
"""

import os
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from launcher.apps.protocol import plan_stored
from launcher.errors import InputError
from launcher.experiment.run import RunFolder
from launcher.workers.allocator import keep_freed_memory
from launcher.workers.keeper import keep_this_process
from launcher.workers.mpi_group import MpiGroup
from launcher.workers.requests import Reply, Request, Train
from launcher.workers.worker import Worker


class Ranks:
    """To the launcher on rank 0, this is a worker like any other."""

    def __init__(self, process_group: MpiGroup) -> None:
        keep_this_process()
        self.process_group, self._worker = process_group, Worker(process_group)

    def ask(self, request: Request) -> Reply:
        return self._serve(self.process_group.broadcast(request))

    def send_signal(self, number: int) -> None:
        self._worker.note_signal(number)

    def kill(self) -> NoReturn:
        os._exit(1)

    def close(self) -> None:
        """The ranks stay, until they are dismissed."""

    def follow(self) -> None:
        """What the other ranks do, until rank 0 dismisses them."""
        while request := self.process_group.broadcast(None):
            self._serve(request)

    def dismiss(self) -> None:
        self.process_group.broadcast(None)
        self.process_group.leave()

    def _serve(self, request: Request) -> Reply:
        try:
            reply = self._worker.serve(request)
        except BaseException as error:
            report = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
            self.process_group.fail(report, "program")
        return reply


def _relay_signals(ranks: Ranks) -> NoReturn:
    """mpiexec passes the launcher's pipe on to rank 0. Each byte is a signal."""
    while received := os.read(sys.stdin.fileno(), 1):
        ranks.send_signal(received[0])
    ranks.kill()


def main() -> None:
    keep_freed_memory(is_one_of_many=True)
    process_group = MpiGroup()
    ranks = Ranks(process_group)
    if not process_group.is_leader:
        ranks.follow()
        return
    threading.Thread(target=_relay_signals, args=(ranks,), daemon=True).start()
    folder = RunFolder(Path(sys.argv[1]))
    spec = plan_stored(folder.config())
    reply = ranks.ask(
        Train(spec, folder.provenance().origin, folder, is_quiet="--quiet" in sys.argv)
    )
    ranks.dismiss()
    if reason := reply.failure or str(InputError(*reply.problems)):
        folder.record_unwatched_end("failed", reason, reply.failure_kind)


if __name__ == "__main__":
    main()
