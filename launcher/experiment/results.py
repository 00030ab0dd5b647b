"""An experiment's runs side by side: what sets each apart, and how well it did."""

import dataclasses
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config import best
from launcher.config.app_lines import APP_CONFIG, as_typed, split_lines
from launcher.config.cluster import SEARCH_WORKERS
from launcher.config.fields import Key
from launcher.config.hiding import Hider
from launcher.config.override_lines import override_value, without_secrets
from launcher.config.schema import OWN, Config, has_mark, keys_with, kind_of, kinds
from launcher.config.sweep import key_of
from launcher.config.values import Values, format_value, is_under, leaves, lookup
from launcher.experiment.files import to_json
from launcher.experiment.fingerprints import describe_input
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Provenance
from launcher.experiment.relocation import Move
from launcher.experiment.run import RunFolder, Status
from launcher.experiment.run_result import result_status
from launcher.experiment.search_record import SearchRecord

MAX_NAMED = 3


@dataclass(frozen=True)
class Result:
    run: RunFolder
    status: Status
    config: Values
    provenance: Provenance
    settings: dict[str, Any]  # the keys that differ between the runs

    @property
    def label(self) -> str:
        words = (f"{key}={format_value(value)}" for key, value in self.settings.items())
        return " ".join(words) or self.run.path.name

    @property
    def experiment(self) -> Experiment:
        return Experiment(self.run.path.parents[1])

    def metric(self, name: str) -> float | None:
        return self.status.metrics.get(name)

    def command(self) -> str:
        """The command that reproduces this run alone in a new folder, with its resumes."""
        provenance, origin = self.provenance, self.provenance.origin
        overrides = provenance.first_overrides if provenance.resumes else provenance.overrides
        overrides = self._with_chosen_runs(overrides)
        dropped = ("name", "search", "cluster.search_workers")
        words = [*origin.flags, *(x for x in overrides if not is_under(key_of(x), *dropped))]
        words += ["~search"] if self.config["search"]["trials"] else []
        if self.config["cluster"].get("search_workers", SEARCH_WORKERS) != SEARCH_WORKERS:
            words.append(f"cluster.search_workers={SEARCH_WORKERS}")  # a file may have set it
        is_named_in_a_file = "name" not in map(key_of, overrides)
        words += ["name=null"] if self.config["name"] and is_named_in_a_file else []
        if provenance.resumes and "wait" in self.config["cluster"]:
            words += ["cluster.wait=true"] * any(key_of(line) == "cluster" for line in overrides)
        for resume in provenance.resumes:
            words += ["--resume-at", str(resume.after_steps or "end"), shlex.join(resume.overrides)]
        is_here = Path(origin.working_dir) == Path.cwd()
        place = "" if is_here else f"cd {shlex.quote(origin.working_dir)} && "
        words, apps = split_lines(words)
        words += ["--", *origin.app_command, *apps] if origin.app_command else []
        return place + shlex.join(["launcher", *words])

    def _with_chosen_runs(self, overrides: Sequence[str]) -> tuple[str, ...]:
        """With the folder in place of each `${best:...}`, which may be another run by now."""
        if self.provenance.waiting or not self.provenance.chosen:
            return tuple(overrides)
        lines = {key_of(line): line for line in overrides}
        for key, text in (self.provenance.interpolations or {}).items():
            if best.INTERPOLATION in str(text):
                signed = lines.pop(key, key).partition("=")[0]
                lines[key] = f"{signed}={override_value(lookup(self.config, key))}"
        return tuple(lines.values())


def read_results(runs: Sequence[RunFolder]) -> list[Result]:
    if not runs:
        return []
    experiment = Experiment(runs[0].path.parents[1])
    search, move = SearchRecord.read(experiment), Move.of(experiment)
    newer = {"search": search.settings} if search else {}
    results = [
        Result(run, result_status(run), run.config_values() | newer, _provenance(run, move), {})
        for run in runs
    ]
    swept = {key_of(line) for result in results for line in result.provenance.swept}
    typed = dict.fromkeys(key_of(x) for result in results for x in result.provenance.overrides)
    keys = [key for key in typed if key in swept or not is_under(key, *keys_with(Key.INCIDENTAL))]
    # Going by what was typed leaves out a key that only follows another, as a=${seed} does.
    keys = [key for key in keys if key in swept or len({_typed(r, key) for r in results}) > 1]
    keys += _edited_keys(results, keys)
    names = {key: column_name(key, keys) for key in keys}
    results = [
        dataclasses.replace(result, settings={names[key]: setting_of(result, key) for key in keys})
        for result in results
    ]
    return _with_histories(results, experiment)


def is_foreign(key: str, result: Result) -> bool:
    """Whether this is a key of the trainer's, whose default a Hydra app's run holds in vain."""
    if lookup(result.config, APP_CONFIG) is None:
        return False
    is_shared = key.partition(".")[0] in Config.model_fields and key != "seed"
    return not is_shared or has_mark(key, Key.TRAINER_ONLY | Key.TRAINING_ONLY)


def own_values(result: Result) -> dict[str, Any]:
    """By dotted key, the values that mean something to this run."""
    return {key: x for key, x in leaves(result.config) if not is_foreign(key, result)}


def column_name(key: str, keys: Collection[str]) -> str:
    """A Hydra app's key goes by its own name, unless another column may have that."""
    return key if as_typed(key) in (*keys, "version", "resumed") else as_typed(key)


def with_differing_settings(results: Sequence[Result]) -> list[Result]:
    """For a table of some of the runs: without the settings that those have in common."""
    if len(results) < 2:
        return list(results)
    keys = [k for k in results[0].settings if len({repr(r.settings[k]) for r in results}) > 1]
    return [dataclasses.replace(r, settings={k: r.settings[k] for k in keys}) for r in results]


def _edited_keys(results: Sequence[Result], keys: Sequence[str]) -> list[str]:
    """Keys that differ between runs of the same command line, as after an edit to a YAML file."""
    launches = {result.provenance.launch for result in results}
    groups = defaultdict(list)
    others = [key for key in keys if key.rpartition(".")[2] != "seed"]
    for result in results if launches == {None} or len(launches) > 1 else ():
        groups[repr([setting_of(result, key) for key in others])].append(result)
    edited: dict[str, None] = {}
    for group in groups.values():
        configs = [as_written(result) for result in group] if group[1:] else []
        for key in dict.fromkeys(key for config in configs for key in config):
            if (
                len(
                    {
                        repr(config.get(key))
                        for config in configs
                        if is_free_form(key, group[0]) or key in config
                    }
                )
                > 1
            ):
                edited[key] = None
    return [
        key for key in edited if not is_under(key, *keys, *keys_with(Key.INCIDENTAL | Key.DERIVED))
    ]


def is_free_form(key: str, result: Result) -> bool:
    """Whether no schema has this key. If one has, a run lacks it only for being older."""
    section, name, *_ = [*key.split("."), ""]
    is_own = section in kinds() and kind_of(result.config[section]) == OWN
    return is_under(key, *keys_with(Key.ARGUMENT)) or (
        is_own and name not in kinds()[section][OWN].model_fields
    )


def as_written(result: Result) -> dict[str, Any]:
    """A run's values, with the interpolation in place of each one that follows other keys."""
    values, provenance = dict(leaves(result.config)), result.provenance
    written = provenance.interpolations
    if written is None:  # they are not on record, but the usual ones can be told
        seeds = (key for key in values if key != "seed" and key.endswith("seed"))
        written = {key: "${seed}" for key in seeds if values[key] == values["seed"]}
        written |= {key_of(x): x.partition("=")[2] for x in provenance.overrides if "${" in x}
    from_outside = re.compile(r"oc\.env|\$\{best:")
    return values | {key: x for key, x in written.items() if not from_outside.search(str(x))}


def _with_histories(results: list[Result], experiment: Experiment) -> list[Result]:
    """Add the settings `version` and `resumed`, where they set runs apart."""
    versions = [version_of(result.provenance) for result in results]
    resumes = [lengthenings_of(result.provenance) for result in results]
    has_versions = len(set(versions)) > 1 or not versions[0].isdecimal()
    ended = experiment.record().get("earlier_versions", []) if has_versions else []
    marked = []
    for result, version, resumed in zip(results, versions, resumes, strict=True):
        settings, notes = dict(result.settings), list(result.status.notes)
        if has_versions:
            settings["version"] = version
            if (number := result.provenance.origin.version) > 1:
                changed = ", ".join(map(describe_input, ended[number - 2]["ended_by"][:MAX_NAMED]))
                notes.append(f"version {number} was adopted after a change to {changed}")
        if len(set(resumes)) > 1:
            settings["resumed"] = resumed
        status = dataclasses.replace(result.status, notes=notes)
        marked.append(dataclasses.replace(result, status=status, settings=settings))
    return marked


def version_of(provenance: Provenance) -> str:
    """A run's version label: 2, or 1+2 if it went on under changed code, or 1? if unsure."""
    numbers = map(str, (*provenance.earlier_versions, provenance.origin.version))
    return "+".join(numbers) + "?" * provenance.has_unsteady_inputs


def lengthenings_of(provenance: Provenance) -> str:
    """The resumes that gave the run another course than a fresh run of its config has."""
    first = [x for x in provenance.first_overrides if is_under(key_of(x), "train", "task")]
    steps = [
        str(resume.after_steps or "the end")
        for resume in provenance.resumes
        if any(is_under(key_of(line), "train", "task") for line in resume.overrides)
    ]
    changed = " ".join(as_typed(line) for line in first if line not in provenance.overrides)
    return f"at {' and '.join(steps)} of {changed or 'the default length'}" if steps else "no"


def _provenance(run: RunFolder, move: Move | None) -> Provenance:
    provenance = run.provenance()
    # An earlier release stored secrets as they were typed.
    provenance = dataclasses.replace(
        provenance, overrides=tuple(map(without_secrets, provenance.overrides))
    )
    if move is None:
        return provenance
    return Provenance.from_json(move.applied(json.loads(to_json(provenance.to_json()))))


def setting_of(result: Result, key: str) -> Any:
    """A key's value, or for a group or a section what was typed for it."""
    value = lookup(result.config, key, ...)
    is_a_section = value is ... or isinstance(value, dict)
    return _typed(result, key) if is_a_section else Hider().in_value(value, key)


def _typed(result: Result, key: str) -> str:
    lines = [line for line in result.provenance.overrides if key_of(line) == key]
    return lines[-1].partition("=")[2] if lines else "default"
