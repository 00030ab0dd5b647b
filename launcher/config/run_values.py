"""The `${hydra:...}` values that stock Hydra knows only once a job runs.

A run's folder is named by its config, so the config cannot hold that name. It holds a
placeholder, which is filled in when a script starts.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError

from launcher.config.override_lines import key_of

JOB_NUMBER = "hydra.job.num"
PLACEHOLDER = re.compile(r"\$\{launcher:(run_dir|run_name|experiment_dir)\}")
FOLDERS = {
    "runtime.output_dir": "run_dir",
    "run.dir": "run_dir",
    "sweep.dir": "experiment_dir",
    "sweep.subdir": "run_name",
}


@dataclass
class RunValues:
    """Answers `${hydra:...}` for one point. `lines` are its overrides."""

    lines: Sequence[str] = ()
    number: int = 0
    used: set[str] = field(default_factory=set)  # those paths in use that depend on the two above

    @classmethod
    def of(cls, lines: Sequence[str]) -> Self:
        numbers = [line.partition("=")[2] for line in lines if key_of(line) == JOB_NUMBER]
        return cls(lines, int(numbers[-1]) if numbers and numbers[-1].isdecimal() else 0)

    def get(self, path: str) -> Any:
        if path in FOLDERS:
            return placeholder(FOLDERS[path])
        lines = [line for line in self.lines if not line.startswith("hydra.")]
        job: Any = HydraConfig.get().job.config.override_dirname
        named = [x.replace("=", job.kv_sep, 1) for x in lines if key_of(x) not in job.exclude_keys]
        of_the_point = {
            "job.num": self.number,
            "job.id": str(self.number),
            "job.override_dirname": job.item_sep.join(sorted(named)),
            "overrides.task": lines,
        }
        if path in of_the_point:
            self.used.add(path)
            return of_the_point[path]
        settings: Any = HydraConfig.get()
        value = OmegaConf.select(settings, path)
        holds_others = any(each.startswith(f"{path}.") for each in [*FOLDERS, *of_the_point])
        is_empty_group = path.removeprefix("runtime.choices.") in settings.runtime.choices
        if holds_others or (value is None and not is_empty_group):
            known = ", ".join([*FOLDERS, *of_the_point, "job.name", "runtime.cwd"])
            raise InterpolationResolutionError(
                f"${{hydra:{path}}} has no value here; these have: {known}, runtime.choices.GROUP"
            )
        return value


def placeholder(name: str) -> str:
    return f"${{launcher:{name}}}"


def with_folder(text: str, run_dir: Path) -> str:
    values = {"run_dir": run_dir, "run_name": run_dir.name, "experiment_dir": run_dir.parent.parent}
    return PLACEHOLDER.sub(lambda found: str(values[found[1]]), text)
