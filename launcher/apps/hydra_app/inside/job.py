"""One run of the app's function, by its own Hydra, with the run's frozen config and folder."""

import dataclasses
import json
import numbers
import os
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from hydra._internal import hydra as hydra_module
from hydra.core import utils
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from launcher.apps.hydra_app.inside.composing import PointComposer
from launcher.apps.hydra_app.inside.freezing import pin
from launcher.apps.hydra_app.inside.messages import (
    OUTPUT_FOLDER,
    RETURNED_FILE,
    RETURNS_VARIABLE,
    RUN_VARIABLE,
)
from launcher.config.best import INTERPOLATION, stand_in
from launcher.config.omegaconf_names import replace_resolver
from launcher.config.secrets import MASK, REFERENCE, is_credential_name
from launcher.config.values import leaves, map_leaves
from launcher.errors import InputError

# Set in each process of a run, by whoever has started it.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK")
# A longer list that is returned holds predictions or a curve.
MAX_OBJECTIVES = 16
PASSWORD_IN_URL = re.compile(r"(://[^:/@\s{]*:)(?!\$\{)[^@/\s]+(?=@)")


def run_frozen(composer: PointComposer, overrides: Sequence[str], function: Any) -> None:
    """Raises what the function raises, as Hydra would."""
    run = Path(os.environ[RUN_VARIABLE])
    task = yaml.load((run / "config.yaml").read_bytes(), yaml.CSafeLoader)["task"]
    try:
        config = composer.compose(overrides)
    except InputError as error:
        # The frozen values need the app's own config, for their types and Hydra's settings.
        raise SystemExit(
            f"the app's YAML files no longer take this run's overrides: {'; '.join(error.problems)}"
            "\nPut the files back and resume, or give other overrides with resume --adopt -- ..."
        ) from None
    if INTERPOLATION in str(task["app_launch"]["overrides"]) and not OmegaConf.has_resolver("best"):
        replace_resolver("best", stand_in)  # for Hydra's copy of the overrides
    composer.record_overrides(config, overrides)
    _place_in(run, config, task["app_launch"]["number"])
    times = task["app_launch"]["times"].items()
    OmegaConf.get_cache(config)["now"] = {tuple(key.split(",")): text for key, text in times}
    utils.HydraConfig.instance().set_config(config)
    pin(config, task["app_config"], task["app_launch"]["drawn"])
    utils.configure_log(config.hydra.hydra_logging, config.hydra.verbose)

    hydra, run_job = composer.hydra, hydra_module.run_job

    def run_and_store(**arguments: Any) -> utils.JobReturn:
        returned = run_job(**arguments)
        if all(os.environ.get(name, "0") == "0" for name in RANK_VARIABLES):
            _store(returned, run)
        return returned

    with (
        _replaced(hydra, "compose_config", lambda **_: config),
        _replaced(hydra_module, "run_job", run_and_store),
        _replaced(utils, "_save_config", _saver_without_secrets(task["app_config"])),
    ):
        hydra.run(config_name=composer.config_name, task_function=function, overrides=[])


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _place_in(run: Path, config: DictConfig, number: int) -> None:
    hydra, folder = config.hydra, run / OUTPUT_FOLDER
    hydra.mode, hydra.job.num, hydra.job.id = RunMode.RUN, number, str(number)
    hydra.run.dir = hydra.runtime.output_dir = _as_text(folder)
    hydra.sweep.dir = _as_text(run.parents[1])
    hydra.sweep.subdir = _as_text(folder.relative_to(run.parents[1]))
    if os.environ.get("RANK", "0") != "0" or os.environ.get("NODE_RANK", "0") != "0":
        hydra.output_subdir = None  # the first rank writes it


def _as_text(path: Path) -> str:
    return str(path).replace("${", "\\${")


def _saver_without_secrets(frozen: Mapping[str, Any]) -> Any:
    """Hydra would copy the passwords in the app's YAML files into the run's folder."""
    save = utils._save_config
    hidden = [
        key
        for key, value in leaves(dict(frozen), into_lists=True)
        if isinstance(value, str) and REFERENCE.search(value)
        if is_credential_name(key) or not key.lower().endswith("key")
    ]

    def save_masked(config: Any, filename: str, output_dir: Path) -> None:
        if hidden and filename == "config.yaml":
            values = OmegaConf.to_container(config, enum_to_str=True)
            config = OmegaConf.create(map_leaves(mask, values))
        elif filename == "hydra.yaml":  # as in a sweeper's storage, or a callback's arguments
            values = OmegaConf.to_container(config, enum_to_str=True)
            if (without := map_leaves(_without_secret, values)) != values:
                config = OmegaConf.create(without)
        save(config, filename, output_dir)

    def mask(key: str, value: Any) -> Any:
        is_reference = isinstance(value, str) and re.fullmatch(r"\$\{[\w.:]+\}", value)
        return MASK if key in hidden and not is_reference else value

    return save_masked


def _without_secret(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if is_credential_name(key) and value not in ("", "???") and "${" not in value:
        return MASK
    return PASSWORD_IN_URL.sub(rf"\1{MASK}", value)


def _store(returned: utils.JobReturn, run: Path) -> None:
    if returned.status == utils.JobStatus.COMPLETED:
        (run / RETURNED_FILE).write_text(json.dumps(_numbers_in(returned.return_value)), "utf-8")
    if folder := os.environ.get(RETURNS_VARIABLE):
        with suppress(Exception):  # the plugin then makes do with the file above
            Path(folder, run.name).write_bytes(pickle.dumps(returned))


def _numbers_in(value: Any) -> Any:
    """A returned value as JSON, with null for all that is no number, list or mapping."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(name): _numbers_in(item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_numbers_in(item) for item in value] if len(value) <= MAX_OBJECTIVES else None
    with suppress(Exception):  # a tensor of more than one number
        number = value.item() if hasattr(value, "item") else value
        return float(number) if isinstance(number, numbers.Real) else None
    return None
