"""Runs of several experiments in one table: which keys, code and inputs set them apart."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.config.fields import Key
from launcher.config.override_lines import key_of
from launcher.config.schema import has_mark, kind_of, kinds
from launcher.config.values import is_under, lookup
from launcher.experiment.fingerprints import differing_files, relative_names
from launcher.experiment.folder import Experiment
from launcher.experiment.results import (
    MAX_NAMED,
    Result,
    as_written,
    column_name,
    is_foreign,
    is_free_form,
    lengthenings_of,
    own_values,
    setting_of,
    version_of,
)


def merged(results: Sequence[Result]) -> list[Result]:
    """The results with settings that hold across all of their experiments."""
    if len({result.experiment for result in results}) < 2:
        return list(results)
    swept = {key_of(line) for result in results for line in result.provenance.swept}
    choices = {key: [_choice(x, key) for x in results] for key in _groups(results, swept)}
    columns: dict[str, list[Any]] = {k: x for k, x in choices.items() if len(set(x)) > 1}
    for key in list(_differing_keys(results, columns, swept)):
        columns[key] = [_value(result, key) for result in results]
    columns = {column_name(key, columns): x for key, x in columns.items()}

    versions, notes = _versions(results)
    histories = {"version": versions, "resumed": [lengthenings_of(x.provenance) for x in results]}
    columns |= {name: values for name, values in histories.items() if len(set(values)) > 1}
    return [
        dataclasses.replace(
            result,
            settings={key: values[row] for key, values in columns.items()},
            status=dataclasses.replace(result.status, notes=[*_own_notes(result), *notes[row]]),
        )
        for row, result in enumerate(results)
    ]


def _own_notes(result: Result) -> list[str]:
    """Without those on its experiment's own version numbers."""
    return result.run.status().notes if "version" in result.settings else result.status.notes


def _groups(results: Sequence[Result], swept: set[str]) -> list[str]:
    """The config groups that have schemas, and any other that an option was typed for."""
    typed = (
        key_of(line)
        for result in results
        for line in result.provenance.overrides
        if _is_option(result, line)
    )
    groups = dict.fromkeys([*kinds(), *typed])
    return [key for key in groups if key in swept or not has_mark(key, Key.INCIDENTAL)]


def _is_option(result: Result, line: str) -> bool:
    is_no_value = isinstance(lookup(result.config, key_of(line), {}), dict)
    return is_no_value and not (line.startswith("~") or line.partition("=")[2].startswith("{"))


def _choice(result: Result, group: str) -> str | None:
    if is_foreign(group, result):
        return None
    typed = str(setting_of(result, group))
    is_named = typed != "default" and not typed.startswith("{")
    return kind_of(result.config.get(group)) if group in kinds() and not is_named else typed


def _value(result: Result, key: str) -> Any:
    is_lacking = lookup(result.config, key, ...) is ... or is_foreign(key, result)
    return None if is_lacking else setting_of(result, key)


def _differing_keys(
    results: Sequence[Result], groups: Mapping[str, Sequence[str]], swept: set[str]
) -> Iterator[str]:
    """Left out are those that only follow another key, or the option of a group that is shown."""
    values, written = [*map(own_values, results)], [*map(as_written, results)]
    for key in dict.fromkeys(key for each in values for key in each):
        if len({repr(each.get(key)) for each in values}) < 2:
            continue
        if has_mark(key, Key.INCIDENTAL | Key.DERIVED) and key not in swept:
            continue
        above = [x for group, x in groups.items() if is_under(key, group.replace("/", "."))]
        seen = defaultdict(set)
        for row, result in enumerate(results):
            if key in values[row] or is_free_form(key, result):
                pair = repr(values[row].get(key)), repr(written[row].get(key))
                seen[tuple(choices[row] for choices in above)].add(pair)
        if key in swept or any(map(_both_differ, seen.values())):
            yield key


def _both_differ(pairs: set[tuple[str, str]]) -> bool:
    return all(len(set(side)) > 1 for side in zip(*pairs, strict=True))


def _versions(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """Each run's version label and notes, numbered anew by the content of code and inputs."""
    known: list[dict[str, Any]] = []
    numbers: dict[tuple[Experiment, int], int] = {}
    notes: dict[int, str] = {}

    def number_of(result: Result, version: int) -> int:
        if (key := (result.experiment, version)) not in numbers:
            versions = result.experiment.file_versions()
            files = relative_names(versions[version - 1], result.provenance.origin.working_dir)
            # An experiment's own versions differ, even if no file shows it.
            taken = {numbers.get((result.experiment, n + 1)) for n in range(len(versions))}
            fitting = (
                n
                for n, x in enumerate(known, 1)
                if n not in taken and not differing_files(x, files)
            )
            if (number := next(fitting, len(known) + 1)) > len(known):
                if known and (changed := differing_files(known[0], files)):
                    named = ", ".join(changed[:MAX_NAMED])
                    notes[number] = f"version {number} differs from version 1 in {named}"
                known.append({})
            known[number - 1] |= {name: each for name, each in files.items() if each}
            numbers[key] = number
        return numbers[key]

    def label(result: Result) -> str:
        own = version_of(result.provenance)
        return re.sub(r"\d+", lambda found: str(number_of(result, int(found[0]))), own)

    labels = [*map(label, results)]
    latest = (number_of(result, result.provenance.origin.version) for result in results)
    return labels, [[notes[number]] if number in notes else [] for number in latest]
