"""What two runs were made of, where that differs: config, code, inputs and packages."""

import difflib
import hashlib
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.app_lines import as_typed
from launcher.config.fields import Key
from launcher.config.hiding import Hider
from launcher.config.schema import has_mark
from launcher.experiment.fingerprints import (
    CONTENT_KEYS,
    WEIGHTS,
    Fingerprint,
    differing_files,
    relative_names,
)
from launcher.experiment.project_files import holds_secrets, is_source
from launcher.experiment.results import Result, own_values, version_of
from launcher.experiment.spec import RunInputs

# For each name, the two runs' values. `ABSENT` stands where a run has none.
Differences = dict[str, tuple[Any, Any]]
ABSENT = "(none)"


@dataclass(frozen=True)
class Ingredients:
    """What one run was made of."""

    result: Result
    config: dict[str, Any]
    files: Mapping[str, Fingerprint]  # all that its version records, by relative name
    own_inputs: Mapping[str, Fingerprint]  # those of them that its config names
    launch: Mapping[str, Any]

    @classmethod
    def of(cls, result: Result, inputs: RunInputs) -> "Ingredients":
        origin, experiment = result.provenance.origin, result.experiment
        files = experiment.file_versions()[origin.version - 1]
        own = {name: files[name] for name in inputs.data if files.get(name)}
        return cls(
            result,
            shown_config(result),
            relative_names(files, origin.working_dir),
            relative_names(own, origin.working_dir),
            experiment.launches()[result.provenance.launch or 0],
        )

    @property
    def packages(self) -> dict[str, str]:
        """Each package's version, or its versions if the launcher and the program have two."""
        found: dict[str, dict[str, None]] = {}
        for names in self.launch["packages"].values():
            for name, _, version in (each.rpartition("-") for each in names):
                found.setdefault(name.lower().replace("_", "-"), {})[version] = None
        python = {"python": self.result.experiment.record()["versions"]["python"]}
        return python | {name: " and ".join(versions) for name, versions in found.items()}

    def text_of(self, name: str) -> list[str] | None:
        """The lines of a code file as the run had it: from its snapshot, the project or git."""
        file = Path(self.result.provenance.origin.working_dir, name)
        for content in self._candidates(file):
            if hashlib.sha256(content).hexdigest() == _digest(self.files[name]):
                is_secret = _held_secrets(file, content)
                return None if is_secret else content.decode(errors="replace").splitlines()
        return None

    def _candidates(self, file: Path) -> Iterator[bytes]:
        with suppress(OSError):
            yield Path(self.result.provenance.origin.in_snapshot(str(file))).read_bytes()
        if commit := self.launch["git_commit"]:
            stored = f"{commit.removesuffix('-dirty')}:./{file.name}"
            with suppress(OSError):
                command = ["git", "cat-file", "blob", "--end-of-options", stored]
                yield subprocess.run(command, cwd=file.parent, capture_output=True).stdout


def _held_secrets(file: Path, content: bytes) -> bool:
    """Whether a file did when it had this content. It may have been cleaned or deleted since."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, file.parent.name, file.name)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(content)
        return holds_secrets(copy)


def shown_config(result: Result) -> dict[str, Any]:
    """By dotted key, as a user types them. The first release stored secrets, which are hidden."""
    return {
        as_typed(key): Hider().in_value(value, key) if isinstance(value, str | list) else value
        for key, value in own_values(result).items()
        if not has_mark(key, Key.DERIVED)
    }


def differences(one: Ingredients, other: Ingredients) -> dict[str, Differences]:
    changed = differing_files(one.files, other.files)

    def files(own: Ingredients, is_code: bool) -> dict[str, Any]:
        names = [*changed, *(own.files if is_code else own.own_inputs)]
        return {name: _summary(own.files[name]) for name in names if _is_code(name) == is_code}

    def history(own: Ingredients) -> dict[str, Any]:
        version = version_of(own.result.provenance)
        unsteady = {} if version.isdecimal() else {"versions that it ran under": version}
        return {"git commit": own.launch["git_commit"] or ABSENT, **unsteady}

    return {
        "config": _compared(one.config, other.config),
        "code": _compared(*(history(each) | files(each, True) for each in (one, other))),
        "inputs": _compared(files(one, False), files(other, False)),
        "packages": _compared(one.packages, other.packages),
    }


def patch(one: Ingredients, other: Ingredients, name: str) -> list[str] | None:
    """The unified diff of a file that both have. None if either's text is gone or is secret."""
    if not (one.files.get(name) and other.files.get(name)):
        return []
    if (old := one.text_of(name)) is None or (new := other.text_of(name)) is None:
        return None
    return list(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm=""))


def _compared(one: Mapping[str, Any], other: Mapping[str, Any]) -> Differences:
    pairs = {name: (one.get(name, ABSENT), other.get(name, ABSENT)) for name in {**one, **other}}
    return {name: pair for name, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def _is_code(name: str) -> bool:
    return is_source(Path(name)) and WEIGHTS not in name


def _digest(fingerprint: Fingerprint) -> str | None:
    return next(filter(None, map((fingerprint or {}).get, CONTENT_KEYS)), None)


def _summary(fingerprint: Fingerprint) -> str:
    return digest[:12] if (digest := _digest(fingerprint)) else ABSENT
