"""Keeping secrets out of a run's log, which takes all that the user's code prints."""

import os
import re
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from launcher.config.schema import Config
from launcher.config.secrets import MASK, environment_for, values_to_mask
from launcher.config.task import ScriptSettings

POLL_SECONDS = 0.05
PIPE_BYTES = 2**20


@contextmanager
def masking(log: IO[str], config: Config) -> Iterator[IO[str]]:
    """A stream that leads into the log. With no secrets about, it is the log itself."""
    may_print_one = environment_for(config.to_values()) or isinstance(config.task, ScriptSettings)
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
    """It does not wait for the pipe's end, which a stray process may hold open."""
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
