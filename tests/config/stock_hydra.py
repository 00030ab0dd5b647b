"""Stock Hydra over conf/, to compare the launcher's composing with."""

from hydra import compose, initialize_config_dir
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from launcher.config.sources import built_in_conf, register_search_path


def composed_by_hydra(overrides):
    plugins = Plugins.instance().plugin_type_to_subclass_list[SearchPathPlugin]
    before = list(plugins)
    register_search_path()
    try:
        with initialize_config_dir(str(built_in_conf()), version_base="1.3"):
            return OmegaConf.to_container(compose("config", overrides), resolve=True)
    finally:
        plugins[:] = before
