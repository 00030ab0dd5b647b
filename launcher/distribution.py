"""Which of the two distributions is installed: the full one, or the skinny one without JAX."""

import functools
import importlib.metadata
import re

FULL, SKINNY = "accel-launcher", "accel-launcher-skinny"


@functools.cache
def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_skinny() -> bool:
    return installed_version(FULL) is None and installed_version(SKINNY) is not None


def own_version() -> str:
    return importlib.metadata.version(SKINNY if is_skinny() else FULL)


@functools.cache
def has_trainer() -> bool:
    """Whether all of the trainer's libraries are there. JAX alone may belong to a user's script."""
    if not is_skinny():
        return True
    requirements = importlib.metadata.requires(SKINNY) or []
    of_trainer = (line for line in requirements if re.search(r"extra == .trainer.", line))
    return all(installed_version(re.split(r"[^\w.-]", line)[0]) for line in of_trainer)


def install_command(extra: str) -> str:
    """The command that adds an extra to what is installed, when run in the checkout."""
    return f'pip install "{"./skinny" if is_skinny() else "."}[{extra}]"'
