"""Serves the launcher's requests on a socket, until that closes."""

from __future__ import annotations

import signal
import socket
import sys
import traceback
from io import BufferedIOBase

import popart

from .sessions import Sessions
from .wire import receive, send


def serve(stream: BufferedIOBase, sessions: Sessions) -> None:
    send(stream, {}, {})  # popart has been imported
    while True:
        try:
            words, arrays = receive(stream)
        except EOFError:
            return
        try:
            answer = getattr(sessions, words.pop("request"))(arrays, **words)
        except Exception as error:
            traceback.print_exc()
            is_memory = isinstance(error, popart.OutOfMemoryException)
            send(stream, {"error": f"{type(error).__name__}: {error}", "is_memory": is_memory}, {})
        else:
            send(stream, {}, answer or {})


def main() -> None:
    # A scheduler signals every process of a job, and the launcher needs this one to save.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    sessions = Sessions()
    try:
        serve(socket.socket(fileno=int(sys.argv[-1])).makefile("rwb"), sessions)
    finally:
        sessions.detach()


main()
