"""The keys that the launch half reads, and how a section finds its schema.

The apps add sections and kinds of tasks, and the clusters their own settings.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, SerializeAsAny
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError, core_schema

from launcher import plugins
from launcher.config.cluster import ClusterSettings
from launcher.config.fields import Index, Key, Settings, Text, Texts
from launcher.config.hardware import HardwareSettings
from launcher.config.sections import EvalSettings, LogSettings, SearchSettings, log_schema
from launcher.config.task import TaskSettings
from launcher.config.values import Values, is_under
from launcher.errors import InputError

# The kind of a section that names the user's own code in `_target_`.
OWN = "_target_"

# The schema of each option of a group.
Kinds = Mapping[str, type[Settings]]


class OneKindOf:
    """Marks the field of a config group, whose section is checked by the schema of its kind."""

    def __init__(self, group: str) -> None:
        self._group = group

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_before_validator_function(
            self._validated, core_schema.any_schema()
        )

    def _validated(self, section: Any) -> Settings:
        if (schema := schema_of(self._group, section)) is None:
            raise PydanticCustomError("unknown_kind", "is of no known kind")
        return schema.model_validate(section)


# `~search` leaves None, and turns a section off.
EMPTY_IF_DELETED = BeforeValidator(lambda section: section or {})
# The trackers' keys are added late, since their modules import this one.
WITH_TRACKERS = BeforeValidator(lambda section: log_schema().model_validate(section))
# For how a run is carried out and watched, which any command may change.
OPERATIONAL = Key.INCIDENTAL | Key.RESUMABLE
LAYOUT = Key.LAYOUT | Key.RESUMABLE | Key.FOR_VALIDATION
FOLDER = Key.PATH | Key.NO_SECRET


class Config(Settings):
    name: Annotated[Text | None, Key.INCIDENTAL | Key.WHOLE_SWEEP | Key.TEXT | Key.NO_SECRET] = None
    """The experiment's folder; repeating a named command continues it."""
    seed: Index = 0
    """Decides initial weights, data order, masking and dropout."""
    output_dir: Annotated[Text, Key.INCIDENTAL | Key.WHOLE_SWEEP | FOLDER] = "outputs"
    """Experiments go here."""
    cache_dir: Annotated[Text | None, OPERATIONAL | FOLDER] = None
    """Prepared data and compiled programs; null is ~/.cache/launcher."""
    rebuild_cache: Annotated[bool, OPERATIONAL | Key.OF_THE_COMMAND] = False
    """Prepare the data again, even if it is cached."""
    ignore_changes: Annotated[Texts, OPERATIONAL] = ()
    """Patterns of files or folders whose changes do not count, such as those that a script
    writes."""

    task: Annotated[TaskSettings, OneKindOf("task"), Key.FOR_VALIDATION]
    hardware: Annotated[HardwareSettings, OneKindOf("hardware"), LAYOUT]
    cluster: Annotated[ClusterSettings, OneKindOf("cluster"), OPERATIONAL | Key.NO_SECRET]

    eval: EvalSettings = EvalSettings.model_construct()
    log: Annotated[SerializeAsAny[LogSettings], WITH_TRACKERS, OPERATIONAL] = Field(
        default_factory=lambda: log_schema().model_construct()
    )
    search: Annotated[
        SearchSettings, EMPTY_IF_DELETED, OPERATIONAL | Key.WHOLE_SWEEP | Key.OF_THE_COMMAND
    ] = SearchSettings.model_construct()

    @classmethod
    def groups(cls) -> dict[str, Kinds]:
        """The config groups whose options have schemas."""
        tasks = {name: schema for app in _apps() for name, schema in app.tasks().items()}
        clusters = plugins.Lazy(lambda: plugins.entry_points(plugins.CLUSTERS), _load_cluster)
        return {"task": tasks, "cluster": clusters}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Builds the sections' deferred schemas, which Pydantic before 2.14 needs to dump them."""
        super().__setstate__(state)
        for section in vars(self).values():
            if isinstance(section, Settings):
                type(section).model_rebuild()

    def stall_limit(self) -> tuple[float, str]:
        """After how many seconds without progress a run is ended, and the key that says so."""
        return self.cluster.stall_seconds or math.inf, "cluster.stall_seconds"

    def stall_warning_seconds(self) -> float:
        """After how many seconds without progress a run gets a warning."""
        return math.inf

    def to_values(self) -> dict[str, Any]:
        """Plain dicts, lists and scalars, as in a YAML file."""
        return _plain(self.model_dump())


def _apps() -> list[Any]:
    return [plugins.load(plugins.APPS, name) for name in plugins.entry_points(plugins.APPS)]


# The schemas of the clusters that this process has asked for. The others are never imported.
_clusters_in_use: dict[str, type[ClusterSettings]] = {}


def _load_cluster(name: str) -> type[ClusterSettings]:
    if name not in _clusters_in_use:
        _clusters_in_use[name] = plugins.load(plugins.CLUSTERS, name).schema
        keys_with.cache_clear()
        _marked_keys.cache_clear()
    return _clusters_in_use[name]


def load_all_clusters() -> None:
    """Make `keys_with` know the keys of every cluster that can be loaded."""
    for name in kinds()["cluster"]:
        with contextlib.suppress(InputError):  # choosing that cluster will say why
            _load_cluster(name)


def cluster_schema(values: Mapping[str, Any]) -> type[ClusterSettings]:
    """The schema of the cluster that these unchecked values name, or the base of all schemas."""
    name = kind_of(values.get("cluster"))
    return _load_cluster(name) if name in kinds()["cluster"] else ClusterSettings


@functools.cache
def root_app() -> Any:
    """The app that conf/ is written for. Every run has its sections, for a script to read too."""
    return max(_apps(), key=lambda app: len(app.schema.model_fields))


def app_name_of(task: object) -> str:
    """The app of a `task` section. One that is of no known kind is the root app's to refuse."""
    return _app_name_of_kind(kind_of(task))


def app_of(task: object) -> Any:
    return plugins.load(plugins.APPS, app_name_of(task))


@functools.cache
def _app_name_of_kind(kind: str) -> str:
    apps = dict(zip(plugins.entry_points(plugins.APPS), _apps(), strict=True))
    root = next(name for name, app in apps.items() if app is root_app())
    return next((name for name, app in apps.items() if kind in app.tasks()), root)


@functools.cache
def kinds() -> dict[str, Kinds]:
    return root_app().schema.groups()


@functools.cache
def built_in_targets() -> dict[str, str]:
    """The name of each task that has a schema of its own, by its `_target_`."""
    targets = {name: getattr(schema, "TARGET", None) for name, schema in kinds()["task"].items()}
    return {target: name for name, target in targets.items() if target}


def kind_of(section: Any) -> str:
    """Which of its group's schemas a section has."""
    if isinstance(section, Settings):
        section = {"kind": getattr(section, "kind", None), OWN: getattr(section, "target", None)}
    if not isinstance(section, dict):
        return ""
    if section.get(OWN) is not None:
        return built_in_targets().get(str(section[OWN]), OWN)
    return str(section.get("kind"))


def schema_of(group: str, section: Any) -> type[Settings] | None:
    """The schema of a group's section. None if it is of no known kind."""
    return kinds().get(group, {}).get(kind_of(section))


def marks_of(field: FieldInfo) -> Key:
    return functools.reduce(Key.__or__, (x for x in field.metadata if isinstance(x, Key)), Key(0))


def has_own_mark(values: Values, key: str, mark: Key) -> bool:
    """Whether a key is, or is in, a field that the chosen option of its group marks so."""
    group, name, *_ = *key.split("."), ""
    schema = schema_of(group, values.get(group))
    field = schema.model_fields.get(name) if schema else None
    return field is not None and mark in marks_of(field)


@functools.cache
def open_groups() -> tuple[str, ...]:
    """The groups whose section may name the user's own code, and so have keys of their own."""
    return tuple(group for group, known in kinds().items() if OWN in known)


@functools.cache
def keys_with(mark: Key) -> tuple[str, ...]:
    """The keys and sections that have this mark, under any option of their group.

    Of the clusters, only those count that a config in this process has named.
    """
    return tuple(dict.fromkeys(key for key, marks in _marked_keys() if marks & mark))


def has_mark(key: str, mark: Key) -> bool:
    return is_under(key, *keys_with(mark))


@functools.cache
def _marked_keys() -> list[tuple[str, Key]]:
    groups: dict[str, Iterable[type[Settings]]] = {k: v.values() for k, v in kinds().items()}
    groups["cluster"] = [ClusterSettings, *_clusters_in_use.values()]

    def walk(schema: type[Settings], prefix: str) -> Iterator[tuple[str, Key]]:
        for name, field in schema.model_fields.items():
            key = prefix + (field.alias or name)
            yield key, marks_of(field)
            # A group's base class counts too, since an option that narrows a key drops its marks.
            below = [*sections_in(field.annotation), *groups.get(key, ())]
            for section in dict.fromkeys(below):
                yield from walk(section, f"{key}.")

    return list(walk(root_app().schema, ""))


def sections_in(annotation: Any) -> list[type[Settings]]:
    if annotation is LogSettings:
        return [log_schema()]
    options = get_args(annotation) if type(None) in get_args(annotation) else [annotation]
    return [each for each in options if isinstance(each, type) and issubclass(each, Settings)]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
