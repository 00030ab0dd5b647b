"""What OmegaConf 2.3, for Hydra 1.3, and OmegaConf 2.4, for Hydra 1.4, keep under other names."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import omegaconf
from omegaconf import OmegaConf

_IS_2_3 = omegaconf.__version__.startswith("2.3.")


def yaml_loader(text: str) -> Any:
    module = import_module("omegaconf._utils" if _IS_2_3 else "omegaconf._yaml")
    return module.get_yaml_loader()(text)


def replace_resolver(name: str, function: Callable[..., Any]) -> None:
    register: Any = OmegaConf.register_new_resolver if _IS_2_3 else OmegaConf.register_resolver
    register(name, function, replace=True)
