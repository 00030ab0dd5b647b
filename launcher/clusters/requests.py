"""What the launcher and a worker say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.config.schema import Config
from launcher.experiment.run import RunFolder


@dataclass(frozen=True)
class Check:
    """Prepare the data and trace the task, and write nothing under output_dir."""

    config: Config
    import_dirs: Sequence[str]
    rebuild_cache: bool = False


@dataclass(frozen=True)
class Train:
    config: Config
    import_dirs: Sequence[str]
    folder: RunFolder


Request = Check | Train


@dataclass(frozen=True)
class Reply:
    problems: Sequence[str] = ()
    failure: str | None = None  # one that the run's own status cannot tell
    steps: int | None = None
