"""Reading SageMaker Debugger's hook JSON into `debug.hook` and `debug.collections`.

The frozen config then holds all that the file said, so a queued or resumed run does not need it.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.config.context import PlanContext
from launcher.config.fields import rule_text
from launcher.config.inputs import Paths
from launcher.config.json_files import read_settings
from launcher.config.values import Values, format_value, is_under, lookup, store
from launcher.errors import InputError, nearest, refuse
from launcher.trainer.debug.settings import CollectionSettings, HookSettings, Saving, Timing

VARIABLE = "SMDEBUG_CONFIG_FILE_PATH"
MODES = ("train", "eval", "predict", "global")
BUCKET_KEYS = ("S3Path", "S3OutputPath")
TOP_KEYS = ("LocalPath", "HookParameters", "CollectionConfigurations", *BUCKET_KEYS)

# In a file, null does not defer to the level further out: it brings the default back.
DEFAULT_INTERVAL, NO_END = 500, 2**63 - 1
FOR_NULL = {
    "save_interval": DEFAULT_INTERVAL,
    "save_steps": [],
    "start_step": 0,
    "end_step": NO_END,
}


def apply_hook_file(values: Values, file: Path, typed: Collection[str]) -> list[str]:
    """The file replaces an option's hook, and typed keys go on top. Returns warnings."""
    kept = {key: lookup(values, key) for key in typed if is_under(key, "debug")}
    read = HookFile(file)
    values["debug"] |= {"hook": read.hook, "collections": read.collections}
    values["debug"]["output_dir"] = read.output_dir or values["debug"].get("output_dir")
    for key, value in kept.items():
        if key != "debug":
            store(values, key, value)
    values["debug"]["config"] = str(file)
    return read.warnings


class HookFile:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._problems: list[str] = []
        self.warnings: list[str] = []
        content = self._with_known_keys(read_settings(file), TOP_KEYS, "")
        self.warnings += [
            f"{file}: {key} is passed over; nothing is uploaded"
            for key in BUCKET_KEYS
            if content.get(key)
        ]
        self.output_dir = content.get("LocalPath")
        if not isinstance(self.output_dir, str | None):
            self._problems.append(f"LocalPath={format_value(self.output_dir)}: should be a folder")
        self.hook = self._parameters(content.get("HookParameters"), HookSettings, "HookParameters")
        self.collections: Values = {}
        for name, parameters in self._entries(content.get("CollectionConfigurations")):
            own = self._parameters(parameters, CollectionSettings, f"collection {name}")
            self.collections[name] = _joined(self.collections.get(name, {}), own)
        refuse(f"{file}: {problem}" for problem in self._problems)

    def _entries(self, entries: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(entries, list | None):
            raise InputError(f"{self._file}: CollectionConfigurations should be a list")
        for number, entry in enumerate(entries or ()):
            place, keys = f"CollectionConfigurations[{number}]", ("Name", "Parameters")
            entry = self._with_known_keys(entry, [f"Collection{key}" for key in keys], place)
            if isinstance(name := entry.get("CollectionName"), str) and name.strip():
                yield name.strip(), entry.get("CollectionParameters")
            else:
                self._problems.append(f"{place}: has no CollectionName; give it one")

    def _parameters(self, given: Any, schema: type[Saving], place: str) -> Values:
        plain = [name for name in schema.model_fields if name.rstrip("_") not in MODES]
        by_mode = [f"{mode}.{name}" for mode in MODES for name in Timing.model_fields]
        flat = self._with_known_keys(given, [*plain, *by_mode, "dry_run"], place)
        if str(dry_run := flat.pop("dry_run", False)).lower() not in ("false", "0", "none"):
            self._problems.append(
                f"{place}: dry_run={format_value(dry_run)}: is not supported; "
                "use launcher plan --compile"
            )
        nested: Values = {}
        for key, value in flat.items():
            if (value := FOR_NULL.get(key.split(".")[-1]) if value is None else value) is not None:
                store(nested, key, value)
        try:
            return schema.model_validate(nested).model_dump(mode="json", exclude_unset=True)
        except ValidationError as failure:
            for error in failure.errors():
                key = ".".join(word for word in error["loc"] if isinstance(word, str))
                rule = rule_text(error)
                self._problems.append(f"{place}: {key}={format_value(error['input'])}: {rule}")
            return {}

    def _with_known_keys(self, given: Any, known: Collection[str], place: str) -> Values:
        """The object's known keys, in their proper letter case. Others are problems."""
        prefix, proper = f"{place}: " * bool(place), {key.lower(): key for key in known}
        if not isinstance(given, dict | None):
            self._problems.append(f'{prefix}should be an object, as in {{"key": value}}')
            return {}
        found: Values = {}
        for key, value in (given or {}).items():
            if (name := proper.get(key.strip().lower())) is None:
                self._problems.append(
                    f"{prefix}{key}: unknown key; did you mean {nearest(key, known)}?"
                )
            elif name in found:
                self._problems.append(f"{prefix}{key}: is given twice; keep one")
            else:
                found[name] = value
        return found


def _joined(earlier: Values, later: Values) -> Values:
    """A collection that is listed twice: patterns add up, and the later entry's timing holds."""
    kept = {"save_histogram"}
    if "reductions" not in later:
        kept |= {"reductions", "save_raw_tensor", "save_shape"}
    patterns = [*earlier.get("include_regex", ()), *later.get("include_regex", ())]
    return {key: earlier[key] for key in kept & set(earlier)} | later | {"include_regex": patterns}


def follow_hook_file(
    values: Values, paths: Paths, context: PlanContext, problems: list[str], is_new: bool
) -> None:
    """Apply the file that `debug.config` names, or in a new run the environment variable."""
    from_variable = os.environ.get(VARIABLE) if is_new else None
    file = lookup(values, "debug.config") or from_variable
    if file and isinstance(file, str) and isinstance(values.get("debug"), dict):
        try:
            path = Path(paths.absolute(file))
            context.warnings += apply_hook_file(values, path, context.typed)
        except InputError as error:
            problems += error.problems
