"""The config of the validation that follows training: the run's own, with some keys changed."""

from collections.abc import Iterator

from launcher.config.overrides import assign, settle_alternatives
from launcher.config.schema import Config
from launcher.config.validate import parse_config
from launcher.config.values import Values, format_value, is_under, leaves, lookup
from launcher.errors import refuse
from launcher.trainer.config.hardware import PHASED_KEYS

# Groups of which the validation may choose another option.
GROUPS = ("execution_mode", "infeed")

CHANGEABLE = ("task", "batch", *GROUPS, "hardware", "precision", "inference", "eval.max_examples")
# The validation gets the trained weights, in the process that has trained them.
FIXED = (
    *(f"task.{name}" for name in ("_target_", "parts", "frozen", "init_from", "init_except")),
    *(f"task.{name}" for name in ("model", "vocab_file", "lowercase", "stats_file", "train_files")),
    *(f"task.{name}" for name in ("strip_accents", "tokenizer", "data_version")),
    *(f"task.{name}" for name in ("host_embedding", "pooler_activation")),
    *(f"hardware.{name}" for name in ("kind", "hosts", "devices_per_host", "simulate", "python")),
    *("hardware.generation", "hardware.topology", "hardware.model", "inference.enabled"),
    *("infeed.skip_enqueue", "infeed.benchmark_only"),
)


def may_change(key: str) -> bool:
    return is_under(key, *CHANGEABLE) and not is_under(key, *FIXED)


def validation_config(config: Config) -> Config:
    values, changes = config.to_values(), config.to_values()["validation"]
    refuse(_forbidden(changes))
    values |= {"validation": {}, "eval": {}, "checkpoint": {}, "debug": {}, "profile": {}}
    values["log"]["histograms"] = False
    values["inference"]["enabled"] = True
    if "batch" in changes:
        values["batch"]["global_size"] = None  # scores do not depend on it, so it need not hold
    if lookup(changes, "execution_mode.kind") not in (None, "phased"):
        values["hardware"] = {k: v for k, v in values["hardware"].items() if k not in PHASED_KEYS}
    for name, section in changes.items():
        if name in GROUPS and lookup(changes, f"{name}.kind"):
            values[name] = {}
        assign(values, name, name, section)
    settle_alternatives(values, {key for key, _ in leaves(changes)})
    return parse_config(values)


def _forbidden(changes: Values) -> Iterator[str]:
    for key, value in leaves(changes):
        if not may_change(key):
            yield (
                f"{key}={format_value(value)}: cannot differ from the training; change only the held-out "
                "data, batch, layout, precision, inference keys or eval.max_examples"
            )
