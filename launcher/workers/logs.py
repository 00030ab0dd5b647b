"""A run's log: what goes to the terminal and to log.txt, with secrets masked."""

import logging
import os
import re
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from launcher.config.schema import Config
from launcher.config.secrets import MASK, environment_for, values_to_mask
from launcher.trackers.progress_bar import console

POLL_SECONDS = 0.05
PIPE_BYTES = 2**20


class ConsoleHandler(logging.Handler):
    """Prints through Rich, which keeps the progress bar below the messages."""

    def emit(self, record: logging.LogRecord) -> None:
        is_on_bar = console.is_terminal and getattr(record, "is_on_bar", False)
        if is_on_bar or getattr(record, "is_for_file", False):
            return
        is_notice = record.levelno >= logging.WARNING
        prefix = f"{record.levelname.lower()}: " if is_notice else ""
        console.print(
            prefix + self.format(record), style="yellow" if is_notice else "", soft_wrap=True
        )


@contextmanager
def logging_to(handler: logging.Handler, level: str) -> Iterator[None]:
    root = logging.getLogger("launcher")
    root.propagate = False
    root.setLevel(level.upper())
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


@contextmanager
def output_to(log: IO[str]) -> Iterator[None]:
    """Catches what a task prints, and what libraries print from C."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    sys.stdout.flush()
    for descriptor in originals:
        os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def file_handler(stream: IO[str]) -> logging.Handler:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return handler


@contextmanager
def masking(log: IO[str], config: Config) -> Iterator[IO[str]]:
    """A stream that leads into the log. With no secrets about, it is the log itself."""
    may_print_one = environment_for(config.to_values()) or config.task.STARTS_A_PROGRAM
    if not (may_print_one and (secrets := values_to_mask())):
        yield log
        return
    source, sink = os.pipe()
    is_closed = threading.Event()
    copier = threading.Thread(
        target=_copy, args=(source, log.fileno(), [*map(os.fsencode, secrets)], is_closed)
    )
    copier.start()
    try:
        with os.fdopen(sink, "w", buffering=1, encoding="utf-8") as stream:
            yield stream
    finally:
        is_closed.set()
        copier.join()
        os.close(source)


def _copy(source: int, log: int, secrets: list[bytes], is_closed: threading.Event) -> None:
    """Copy masked text to the log until `is_closed`: a stray process may hold the pipe open."""
    pattern, held, is_last = re.compile(b"|".join(map(re.escape, secrets))), b"", False
    while not is_last:
        is_last = is_closed.is_set()
        if select.select([source], [], [], 0 if is_last else POLL_SECONDS)[0]:
            held += (new := os.read(source, PIPE_BYTES))
            is_last = is_last or not new
        text = pattern.sub(MASK.encode(), held)
        end = len(text) - (0 if is_last else _length_of_a_start(text, secrets))
        held = text[end:]
        with suppress(OSError):  # on a full disk, whoever prints must not be left waiting
            os.write(log, text[:end])


def _length_of_a_start(text: bytes, secrets: list[bytes]) -> int:
    """How many bytes at the end of the text may be the start of a secret."""
    starts = (n for secret in secrets for n in range(len(secret)) if text.endswith(secret[:n]))
    return max(starts)
