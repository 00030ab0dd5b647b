"""Where Hydra looks for YAML files, and how it reads them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException, ValidationError

from launcher.config.limits import refuse_if_large, refuse_if_unwieldy
from launcher.config.values import spell
from launcher.errors import InputError

CLOCK = re.compile(r"\d+(:\d+)+")


def built_in_conf() -> Path:
    """conf/ lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


class YamlFolder(FileConfigSource):
    """Hydra's file source, except that a byte order mark does not hide the `@package` line."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        text = _yaml_text(file)
        with _explaining(file):
            config = OmegaConf.create(_with_times_quoted(text))
        header = self._get_header_dict(text)
        if config_path.startswith("experiment/") and header["package"] is None:
            header["package"] = "_global_"
        return ConfigResult(self.provider, f"yaml://{self.path}", config, header)


def read_flat_yaml(file: Path) -> dict[str, str]:
    """Every value as the text that was written, and a list with commas."""
    text = _yaml_text(file)
    with _explaining(file):
        content = yaml.load(text, yaml.CBaseLoader) or {}
    return {
        key: spell(x).strip("[]") if isinstance(x, list) else spell(x) for key, x in content.items()
    }


def _yaml_text(file: Path) -> str:
    refuse_if_large(file)
    with _explaining(file):
        text = file.read_text(encoding="utf-8-sig")
        refuse_if_unwieldy(yaml.parse(text, yaml.CSafeLoader), file)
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


def _with_times_quoted(text: str) -> str:
    """YAML would read 12:00:00 in base 60, as the number 43200."""
    for token in reversed(list(yaml.scan(text))) if CLOCK.search(text) else ():
        if isinstance(token, yaml.ScalarToken) and token.plain and CLOCK.fullmatch(token.value):
            text = f"{text[: token.start_mark.index]}'{token.value}'{text[token.end_mark.index :]}"
    return text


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
    """Stock Hydra searches a user's folder last, which hides options named like built-in ones."""
    setup_globals()
    Plugins.instance().register(YamlFolder)
    search_path = ConfigSearchPathImpl()
    search_path.append("hydra", "pkg://hydra.conf")
    for folder in config_dirs:
        search_path.append("command-line", f"yaml://{folder}")
    search_path.append("main", f"yaml://{built_in_conf()}")
    search_path.append("schema", "structured://")
    return ConfigLoaderImpl(search_path)
