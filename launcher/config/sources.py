"""Where Hydra looks for YAML files, and how it reads them."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.errors import InputError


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
        try:
            text = file.read_text(encoding="utf-8-sig")
            if not isinstance(yaml.compose(text, yaml.CSafeLoader), yaml.MappingNode | None):
                raise InputError(f"{file}: should hold lines of the form 'key: value'")
            config = OmegaConf.create(text)
        except UnicodeDecodeError:
            raise InputError(f"{file}: is not UTF-8 text; save it as UTF-8") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(f"{file}, line {line}: is not valid YAML: {error.problem}") from None
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(f"{file}: {' '.join(str(error).split())}") from None
        header = self._get_header_dict(text)
        if config_path.startswith("experiment/") and header["package"] is None:
            header["package"] = "_global_"
        return ConfigResult(self.provider, f"yaml://{self.path}", config, header)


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
