"""A run's config, as far as it decides which layout is the fastest."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import yaml

from launcher.config.inputs import is_path_key
from launcher.config.schema import kind_of
from launcher.config.targets import allow_imports_from
from launcher.config.values import leaves, store
from launcher.errors import InputError
from launcher.experiment.origin import Origin
from launcher.experiment.spec import RunSpec
from launcher.trainer.config.layout import Pipeline
from launcher.trainer.config.schema import TrainerConfig, trainer_config
from launcher.trainer.plan.planning import make_plan
from launcher.trainer.plan.run_plan import RunPlan
from launcher.tuning.solvers import Params

# A measurement needs no more of a config.
MEASURED = (
    *("seed", "precision", "cache_dir", "task", "execution_mode", "schedule", "hardware"),
    *("optimizer", "infeed", "batch", "train", "ema"),
)


@dataclass(frozen=True)
class Training:
    kind: ClassVar = "training"
    key: ClassVar = None

    config: TrainerConfig
    origin: Origin
    line: str

    @classmethod
    def of(cls, plan: RunPlan, origin: Origin, line: str) -> Self:
        if reason := why_not_tunable(plan):
            raise InputError(f"{reason}; only training on one host's real devices can be tuned")
        values = plan.config.to_values()
        values = {name: values[name] for name in MEASURED}
        values |= {"cluster": {"kind": "local"}, "eval": {"max_examples": 0}}
        return cls(trainer_config(values), origin, line)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        config = trainer_config(yaml.load(fields["config"], yaml.CSafeLoader))
        return cls(config, Origin.from_json(fields["origin"]), fields["line"])

    @property
    def fields(self) -> dict[str, Any]:
        # YAML, since JSON would turn the steps of a schedule's table into text.
        config = yaml.dump(self.config.to_values(), Dumper=yaml.CSafeDumper)
        return {"config": config, "origin": dataclasses.asdict(self.origin), "line": self.line}

    @functools.cached_property
    def plan(self) -> RunPlan:
        allow_imports_from(self.origin.import_dirs)
        return make_plan(self.config)

    @property
    def identity(self) -> object:
        return identity_of(self.plan)

    @property
    def precision(self) -> str:
        return self.config.precision

    @property
    def batchsize(self) -> int:
        return self.plan.layout.batch.global_size


def trainers_plan(spec: RunSpec) -> RunPlan:
    if not isinstance(spec, RunPlan):
        raise InputError(f"task={kind_of(spec.config.task)}: only the trainer's runs are tuned")
    return spec


def why_not_tunable(plan: RunPlan) -> str | None:
    machine, infeed = plan.layout.machine, plan.config.infeed
    reasons = {
        "inference.enabled=true": plan.is_inference,
        f"hardware: has {machine.kind.upper()}s": not machine.backend.uses_xla,
        "hardware.simulate=true": machine.is_simulated,
        f"hardware: has {machine.hosts} hosts": machine.hosts > 1,
        "infeed: is set to train nothing": infeed.skip_enqueue or infeed.benchmark_only,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def identity_of(plan: RunPlan) -> object:
    """What identifies a training in the database: not its layout, paths or hyperparameters."""
    config, layout, rule = plan.config, plan.layout, plan.program.update_rule
    task = leaves(config.task.model_dump(mode="json", exclude_defaults=True))
    placed = (
        [location.device for location in layout.placement.layers],
        layout.mode,
        layout.batch.replicas,
    )
    return {
        "task": {
            k: v for k, v in task if not (is_path_key(k) or k in ("init_from", "init_except"))
        },
        "hardware": config.hardware.model_dump(mode="json", exclude_defaults=True),
        "precision": [config.precision, plan.program.dynamic_loss_scale],
        "optimizer": rule and (rule.target or rule.kind),
        "infeed": config.infeed.kind,
        "global_batch": layout.batch.global_size,
        "placement": placed if is_placement_fixed(config) else None,
    }


def is_placement_fixed(config: TrainerConfig) -> bool:
    """Whether layers have to stay where they are, as under per-stage scaling."""
    mode = config.execution_mode
    is_scaled = isinstance(mode, Pipeline) and (mode.scale_learning_rate or mode.scale_momentum)
    return bool(is_scaled or config.hardware.assignment or config.infeed.kind == "partitioned")


def laid_out(plan: RunPlan, params: Params, kept: Collection[str] = ()) -> RunPlan:
    """The same run in another layout. The keys in `kept` stay as they are."""
    values = plan.config.to_values()
    before = dict(leaves(values))
    values["batch"] |= {"accumulation": None, "global_size": plan.layout.batch.global_size}
    if "execution_mode" in params:
        values["execution_mode"] = {"kind": params["execution_mode"]}
    for key, value in params.items():
        if key != "execution_mode":
            store(values, key, value)
    for key in kept:
        if key.startswith(("batch.", "execution_mode.")) and key in before:
            store(values, key, before[key])
    return make_plan(trainer_config(values), context=plan.context)
