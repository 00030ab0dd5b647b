"""The keys of a run of a Hydra app."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from launcher.apps.program.spec import ProgramSettings
from launcher.config.app_command import CONFIG_FLAGS, PYTHON, program_index
from launcher.config.fields import Key, Texts, Words


@dataclass(frozen=True)
class AppLaunch:
    """How the app's config was arrived at. None of this is part of a run's identity."""

    overrides: list[str]
    number: int  # its hydra.job.num
    times: dict[str, str]  # ${now:...}, by pattern
    drawn: dict[str, Any]  # by key, the values of resolvers that never repeat
    secrets: list[str]  # references to the variables that its config reads
    config_dirs: list[str]
    direction: str | None  # its sweeper's, as min or max
    output_dir: str | None = None  # where Hydra's output folder is, if not in the run's


class HydraAppSettings(ProgramSettings):
    TARGET = "hydra_app"

    command: Annotated[Words, Key.COMMAND] = ()
    """Filled in by the launcher: the words after --, without the overrides."""
    unchecked: Annotated[Texts, Key.RESUMABLE | Key.NO_SECRET] = ()
    """Keys of the app, or whole sections, that are left for the run to resolve and use."""
    app_config: Annotated[dict[Any, Any], Key.ARGUMENT | Key.EXTENDS] = {}
    """Filled in by the launcher: the app's resolved config."""
    app_launch: Annotated[dict[str, Any], Key.RESUMABLE | Key.DERIVED] = {}
    """Filled in by the launcher: the app's overrides, and the values that differ at each launch."""

    @property
    def launch(self) -> AppLaunch:
        return AppLaunch(**self.app_launch)

    @property
    def title(self) -> str:
        return self.command[program_index(self.command)].rpartition("/")[2].removesuffix(".py")

    @model_serializer(mode="wrap", when_used="json")
    def _as_hashed(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A run is its program and its config, however the Python and the files were named."""
        values = serialize(self)
        values.pop("app_launch", None)
        values.pop("unchecked", None)
        return values | {"command": _program(self.command), "order": [*_orders(self.app_config)]}


def _program(command: tuple[str, ...]) -> list[str]:
    words = command[1:] if command and PYTHON.fullmatch(command[0]) else command
    return [
        os.path.normpath(word)
        for before, word in zip(["", *words], words, strict=False)
        if before not in CONFIG_FLAGS and word.partition("=")[0] not in (*CONFIG_FLAGS, "-u")
    ]


def _orders(section: dict[Any, Any]) -> Iterator[list[str]]:
    """The hash ignores the order of keys, but that of transforms or callbacks can matter."""
    inner = {str(name): x for name, x in section.items() if isinstance(x, dict)}
    if len(targets := [name for name, x in inner.items() if "_target_" in x]) > 1:
        yield targets
    for name in sorted(inner):
        yield from _orders(inner[name])
