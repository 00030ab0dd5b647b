"""Where Hydra looks for YAML files, and how it reads them."""

import builtins
import functools
import importlib.util
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException, ValidationError

from launcher.config.defaults import (
    base_schema,
    defaults_of,
    over,
    plugin_options,
    schema_of_file,
    shared_defaults,
    top_level_defaults,
)
from launcher.config.fields import Settings
from launcher.config.hiding import Hider, has_secrets
from launcher.config.limits import refuse_if_large, refuse_oversized_yaml
from launcher.config.omegaconf_names import yaml_loader
from launcher.config.override_lines import parse_line, without_secrets
from launcher.config.schema import kinds
from launcher.config.typed_text import mark, text_of, value_of
from launcher.config.values import Values, format_value, is_under, lookup, map_leaves
from launcher.errors import InputError, refuse

CLOCK = re.compile(r"\d+(:\d+)+")
SWEEP_PARAMS = "hydra.sweeper.params"
TEXT_TAG = "tag:yaml.org,2002:str"
RETYPING_TAGS = [f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool")]

# Hydra copies its sources before it asks them, so they cannot keep this themselves.
_files_read: ContextVar[set[Path]] = ContextVar("files_read")


def built_in_conf() -> Path:
    """conf/ lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def default_option(group: str) -> str:
    listed = yaml.safe_load((built_in_conf() / "config.yaml").read_bytes())["defaults"]
    return next(entry[group] for entry in listed if isinstance(entry, dict) and group in entry)


class YamlFolder(FileConfigSource):
    """Hydra's file source, except that it hides secrets and allows a byte order mark."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        name = self._normalize_file_name(config_path)
        package, content = self._read(name)
        with _explaining(Path(self.path, name)):
            config = OmegaConf.create(map_leaves(self._converted, content, _section(package, name)))
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def _read(self, name: str) -> tuple[str | None, Values]:
        """A file's package and content."""
        found = _read_users_file(Path(self.path), name)
        _files_read.get(set()).add(Path(self.path, name))
        return found

    def _converted(self, key: str, value: Any) -> Any:
        return value_of(value)


class TextKeepingFolder(YamlFolder):
    """Leaves values marked with their text, since any of them may end up in `task.args`."""

    @staticmethod
    def scheme() -> str:
        return "text"

    def _converted(self, key: str, value: Any) -> Any:
        return value_of(value) if is_under(key, "hydra") else value


class BuiltInFolder(YamlFolder):
    """conf/, with the schemas' defaults under each file. A kind without a file is an option too."""

    @staticmethod
    def scheme() -> str:
        return "builtin"

    def is_config(self, config_path: str) -> bool:
        group, _, option = config_path.removesuffix(".yaml").rpartition("/")
        return super().is_config(config_path) or option in self._options_without_file(group)

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        more = self._options_without_file(config_path) if results_filter != ObjectType.GROUP else []
        return sorted([*super().list(config_path, results_filter), *more])

    def _options_without_file(self, group: str) -> builtins.list[str]:
        return [
            x for x in plugin_options(group) if not Path(self.path, group, f"{x}.yaml").exists()
        ]

    def _read(self, name: str) -> tuple[str | None, Values]:
        text, content = self.as_written(name)
        return _package(text, name), over(self.defaults_under(name), content)

    def as_written(self, name: str) -> tuple[str, Values]:
        """A file's text and its content."""
        file = Path(self.path, name)
        if not file.is_file():
            return "", {"kind": file.stem}
        return _read_built_in_file(file)

    def schema_of(self, name: str) -> type[Settings] | None:
        text, content = self.as_written(name)
        header = self._get_header_dict(text).get("schema")
        return schema_of_file(name.partition("/")[0], content, header)

    def defaults_under(self, name: str) -> Values:
        """The defaults that config.yaml and the files in its defaults list have not given."""
        if name == "config.yaml":
            return top_level_defaults()
        if (schema := self.schema_of(name)) is None:
            return {}
        group, listed = name.partition("/")[0], self.as_written(name)[1].get("defaults", [])
        files = [x.partition("@")[0] for x in listed if isinstance(x, str) and x != "_self_"]
        included = (self.schema_of(f"{Path(name).parent}/{file}.yaml") for file in files)
        is_option = group in kinds() and issubclass(schema, base_schema(group))
        given = shared_defaults(group) if is_option else {}
        for each in filter(None, included):
            given |= defaults_of(each)
        subgroups = {key for entry in listed if isinstance(entry, dict) for key in entry}
        return {
            key: value
            for key, value in defaults_of(schema).items()
            if key not in subgroups and given.get(key, ...) != value
        }


@contextmanager
def recording_files_read(files: set[Path]) -> Iterator[None]:
    """Add each file of the user's that Hydra reads meanwhile."""
    token = _files_read.set(files)
    try:
        yield
    finally:
        _files_read.reset(token)


@functools.cache
def _read_built_in_file(file: Path) -> tuple[str, Values]:
    text = _yaml_text(file)
    return text, _parse(text, file)


def _package(text: str, name: str) -> str | None:
    package = YamlFolder._get_header_dict(text)["package"]
    return "_global_" if package is None and name.startswith("experiment/") else package


def _section(package: str | None, name: str) -> str:
    """The key that a file's content goes under, unless a defaults list moves it."""
    group = name.rpartition("/")[0].replace("/", ".")
    section = group if package is None else package.replace("_group_", group)
    return section.removeprefix("_global_").strip(".")


def _read_users_file(folder: Path, name: str) -> tuple[str | None, Values]:
    """The package and content of a file. Its secrets are stored under the file's name."""
    text = _yaml_text(folder / name)
    package, content = _package(text, name), _parse(text, folder / name)
    source = name.removesuffix(".yaml")
    with _explaining(folder / name):
        hidden = Hider(source).in_value(content, _section(package, name))
    if "defaults" in content:
        hidden["defaults"] = map_leaves(lambda _, x: value_of(x), content["defaults"])
    params = lookup(hidden, SWEEP_PARAMS)
    for key, value in params.items() if isinstance(params, dict) else ():
        if not isinstance(value, dict | list):
            params[key] = without_secrets(f"{key}={text_of(value)}", source).partition("=")[2]
    return package, hidden


def _parse(text: str, file: Path) -> Values:
    """As OmegaConf reads YAML, but with each value marked whose text that would lose."""
    loader = yaml_loader(text)

    def keep_text(node: yaml.Node, is_argument: bool) -> None:
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.tag in RETYPING_TAGS and is_argument and not _is_plain(loader, key):
                    key.tag = TEXT_TAG
                keep_text(value, is_argument or key.value == "args")
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                keep_text(item, is_argument)
        elif node.tag in RETYPING_TAGS and not _is_plain(loader, node):
            if not CLOCK.fullmatch(node.value):  # YAML would read 12:00:00 in base 60
                node.value = mark(node.value, _scalar(loader, node))
            node.tag = TEXT_TAG

    with _explaining(file):
        if (root := loader.get_single_node()) is None:
            return {}
        keep_text(root, False)
        return loader.construct_document(root)


def _scalar(loader: Any, node: yaml.Node) -> Any:
    return loader.yaml_constructors[node.tag](loader, node)


def _is_plain(loader: Any, node: yaml.Node) -> bool:
    """Whether a number or boolean says all that its text does. So does one with a `!!tag`."""
    if loader.resolve(yaml.ScalarNode, node.value, (True, False)) != node.tag:
        return True
    is_literal = node.value.lower().lstrip("+-") in ("true", "false", ".inf", ".nan")
    return is_literal or str(_scalar(loader, node)) == node.value


class _FaithfulDumper(yaml.SafeDumper):
    """Writes what `_parse` reads back the same: numbers bare as they were, and text in quotes."""

    def represent_data(self, data: Any) -> yaml.Node:
        if value_of(data) is not data or (isinstance(data, float) and math.isfinite(data)):
            text = text_of(data)
            return yaml.ScalarNode(self.resolve(yaml.ScalarNode, text, (True, False)), text)
        if isinstance(data, str):
            return yaml.ScalarNode(TEXT_TAG, data, style='"')
        return super().represent_data(data)


def text_without_secrets(folder: Path, name: str) -> str:
    """YAML that composes as the user's file does, with references for secrets and no comments."""
    package, content = _read_users_file(folder, name)
    text = yaml.dump(content, Dumper=_FaithfulDumper, sort_keys=False, allow_unicode=True)
    return f"# @package {package}\n{text}" if package else text


def yaml_holds_secrets(file: Path) -> bool:
    """Whether composing would hide any of a YAML or JSON file. False if it cannot be parsed."""
    try:
        content = _parse(_yaml_text(file), file)
    except InputError:
        return False
    return has_secrets(content) or has_secrets(lookup(content, SWEEP_PARAMS))


def search_path_of(config_dirs: Sequence[str], config_name: str, working_dir: str) -> list[str]:
    """The folders in the `hydra.searchpath` of the user's own top-level config, if they exist."""
    name = YamlFolder._normalize_file_name(config_name)
    file = next(filter(Path.is_file, (Path(folder, name) for folder in config_dirs)), None)
    if file is None or "searchpath" not in (text := _yaml_text(file)):
        return []
    with _explaining(file):
        content = map_leaves(lambda _, x: value_of(x), _parse(text, file))
        entries = OmegaConf.select(OmegaConf.create(content), "hydra.searchpath")
        if not OmegaConf.is_list(entries):
            return []  # Hydra says what is wrong with it
        folders = [_search_path_folder(str(entry), working_dir) for entry in entries]
    return [folder for folder in folders if folder]


def typed_search_path(line: str) -> list[str]:
    """The folders of the override `hydra.searchpath=[...]`."""
    with explaining_hydra():
        entries = OmegaConf.create({"entries": parse_line(line, False).value()}).entries
        if not OmegaConf.is_list(entries):
            raise InputError(f"{line}: should be a list, as in 'hydra.searchpath=[file://DIR]'")
        folders = {str(entry): _search_path_folder(str(entry), ".") for entry in entries}
    refuse(
        f"hydra.searchpath: {entry} is no folder or installed package; check it"
        for entry, folder in folders.items()
        if folder is None
    )
    return list(filter(None, folders.values()))


def _search_path_folder(entry: str, working_dir: str) -> str | None:
    """The folder that an entry of `hydra.searchpath` names, if there is one."""
    scheme, _, place = entry.rpartition("://")
    if scheme == "pkg":
        # Only the top package is looked up, since finding a lower one would run its code.
        top, *below = re.split(r"[./]", place)
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
        roots = [*((spec and spec.submodule_search_locations) or ()), Path(working_dir, top)]
        folders = [Path(root, *below) for root in roots]
    else:
        folders = [Path(working_dir, Path(place).expanduser())] if scheme in ("", "file") else []
    return next((str(folder.resolve()) for folder in folders if folder.is_dir()), None)


def read_flat_yaml(file: Path) -> dict[str, str]:
    """Every value as the text that was written, and a list with commas."""
    text = _yaml_text(file)
    with _explaining(file):
        content = yaml.load(text, yaml.CBaseLoader) or {}
    return {
        key: format_value(x).strip("[]") if isinstance(x, list) else format_value(x)
        for key, x in content.items()
    }


def _yaml_text(file: Path) -> str:
    refuse_if_large(file)
    with _explaining(file):
        text = file.read_text(encoding="utf-8-sig")
        refuse_oversized_yaml(yaml.parse(text, yaml.CSafeLoader), file)
        if not isinstance(yaml.compose(text, yaml.CSafeLoader), yaml.MappingNode | None):
            raise InputError(f"{file}: should hold lines of the form 'key: value'")
    return text


@contextmanager
def _explaining(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{file}: is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{file}, line {line}: is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{file}: {' '.join(str(error).split())}") from None


@contextmanager
def explaining_hydra(*also: type[Exception]) -> Iterator[None]:
    """Hydra's complaint as one line, without its list of the folders that it has searched."""
    complaints: tuple[type[Exception], ...] = (HydraException, OmegaConfBaseException, ValueError)
    try:
        yield
    except RecursionError:
        raise InputError(
            "defaults: a file includes itself, directly or through others; remove that entry"
        ) from None
    except complaints + also as error:
        words = re.split(r"Config search path|Search path", str(error))[0]
        # For a value that does not fit its key, only the cause says what would.
        if isinstance(cause := error.__cause__, ValidationError) or not words:
            words = f"{words}: {cause}".removeprefix(": ")
        raise InputError(" ".join(words.split())) from None


def make_loader(config_dirs: Sequence[Path]) -> ConfigLoaderImpl:
    """Hydra's loader, but with the user's folders first, so their options replace built-in ones."""
    setup_globals()
    Plugins.instance().register(BuiltInFolder)
    Plugins.instance().register(TextKeepingFolder)
    search_path = ConfigSearchPathImpl()
    search_path.append("hydra", "pkg://hydra.conf")
    for folder in config_dirs:
        search_path.append("command-line", f"text://{folder}")
    search_path.append("main", f"builtin://{built_in_conf()}")
    search_path.append("schema", "structured://")
    return ConfigLoaderImpl(search_path)


def register_search_path(config_dirs: Sequence[str] = ()) -> None:
    """Make stock Hydra read the user's folders first, and then conf/ with its defaults."""

    class LaunchersSources(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            main = SearchPathQuery(provider="main")
            for folder in config_dirs:
                search_path.prepend("user", f"yaml://{folder}", main)
            search_path.prepend("launcher", f"builtin://{built_in_conf()}", main)

    for plugin in (YamlFolder, BuiltInFolder, LaunchersSources):
        Plugins.instance().register(plugin)
