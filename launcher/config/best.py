"""`${best:FOLDER}` while a config is composed: a stand-in for a run that is chosen later.

The stand-in looks like an absolute path, and holds nothing that OmegaConf or a shell would read.
This module is also imported inside a user's Hydra app, so it needs no library.
"""

import re
from collections.abc import Callable
from urllib.parse import quote, unquote

INTERPOLATION = "${best:"
_STAND_IN = re.compile(r"/\{best:([^{}\s]*)\}")


def stand_in(*arguments: object) -> str:
    """The arguments are a folder, and perhaps a metric and its direction."""
    return "/{best:" + ",".join(quote(str(each)) for each in arguments) + "}"


def has_stand_in(text: str) -> bool:
    return bool(_STAND_IN.search(text))


def with_stand_ins_replaced(text: str, replace: Callable[..., str]) -> str:
    return _STAND_IN.sub(lambda found: replace(*map(unquote, found[1].split(","))), text)


def as_interpolation(*arguments: str) -> str:
    return INTERPOLATION + ",".join(arguments) + "}"


def with_stand_ins(unresolved: str) -> str:
    """For a text that is not resolved at the launch, since another part of it is the run's."""
    return re.sub(
        r"(?<!\\)\$\{best:([^{}$]*)\}",
        lambda found: stand_in(*(each.strip(" '\"") for each in found[1].split(","))),
        unresolved,
    )
