"""An experiment's runs side by side: what sets each apart, and how well it did."""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.cluster import SEARCH_WORKERS
from launcher.config.sweep import key_of
from launcher.config.values import Values, is_under, lookup, spell
from launcher.experiment.folder import Experiment
from launcher.experiment.naming import INCIDENTAL_KEYS
from launcher.experiment.origin import Provenance
from launcher.experiment.run import RunFolder, Status
from launcher.experiment.search_record import SearchRecord


@dataclass(frozen=True)
class Result:
    run: RunFolder
    status: Status
    config: Values
    provenance: Provenance
    settings: dict[str, Any]  # the keys that differ between the runs

    @property
    def label(self) -> str:
        words = (f"{key}={spell(value)}" for key, value in self.settings.items())
        return " ".join(words) or self.run.path.name

    def metric(self, name: str) -> float | None:
        return self.status.metrics.get(name)

    def command(self) -> str:
        """Launches this run alone, into a new folder."""
        origin = self.provenance.origin
        words = origin.flags
        dropped = ("name", "search", "cluster.search_workers")
        words += [x for x in self.provenance.overrides if not is_under(key_of(x), *dropped)]
        words += ["~search"] if self.config["search"]["trials"] else []
        if self.config["cluster"].get("search_workers", SEARCH_WORKERS) != SEARCH_WORKERS:
            words.append(f"cluster.search_workers={SEARCH_WORKERS}")  # a file may have set it
        is_named_in_a_file = "name" not in map(key_of, self.provenance.overrides)
        words += ["name=null"] if self.config["name"] and is_named_in_a_file else []
        is_here = Path(origin.working_dir) == Path.cwd()
        place = "" if is_here else f"cd {shlex.quote(origin.working_dir)} && "
        return place + shlex.join(["launcher", *words])


def read_results(runs: Sequence[RunFolder]) -> list[Result]:
    search = SearchRecord.read(Experiment(runs[0].path.parents[1])) if runs else None
    newer = {"search": search.settings} if search else {}
    results = [Result(r, r.status(), _config(r) | newer, r.provenance(), {}) for r in runs]
    swept = {key_of(line) for result in results for line in result.provenance.swept}
    typed = dict.fromkeys(key_of(x) for result in results for x in result.provenance.overrides)
    keys = [key for key in typed if key in swept or not is_under(key, *INCIDENTAL_KEYS)]
    # Going by what was typed leaves out a key that only follows another, as a=${seed} does.
    keys = [key for key in keys if key in swept or len({_typed(r, key) for r in results}) > 1]
    return [
        dataclasses.replace(result, settings={key: _setting(result, key) for key in keys})
        for result in results
    ]


def _config(run: RunFolder) -> Values:
    try:
        return json.loads(run.plan_file.read_bytes())["config"]  # far quicker than the YAML
    except (OSError, ValueError, KeyError):
        return run.config().to_values()


def _setting(result: Result, key: str) -> Any:
    value = lookup(result.config, key, ...)
    return _typed(result, key) if value is ... or isinstance(value, dict) else value


def _typed(result: Result, key: str) -> str:
    lines = [line for line in result.provenance.overrides if key_of(line) == key]
    return lines[-1].partition("=")[2] if lines else "default"
