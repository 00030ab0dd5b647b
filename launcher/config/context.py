"""What composing a config has found out, beside its values and its problems."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema import Config
from launcher.errors import Problem, keys_of


@dataclass(frozen=True)
class Waiting:
    """What a run keeps of its launch, to be planned again once `cluster.after` has finished."""

    experiment: str  # the folder that it waits for
    missing: Sequence[str] = ()  # the inputs that are not there yet, or not complete
    task: Mapping[str, Any] = field(default_factory=dict)  # keys, before files settled them
    chosen_keys: Sequence[str] = ()  # those that `task.init_from` may not replace


@dataclass
class PlanContext:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    missing_files: list[str] = field(default_factory=list)
    may_be_missing: Collection[str] = ()  # the keys whose files need not exist, for `plan`
    typed: set[str] = field(default_factory=set)  # the keys that the command line has set
    named: set[str] = field(default_factory=set)  # all before its equals signs, groups too
    written: set[str] = field(default_factory=set)  # those that a recipe or a user's file has
    untuned: Config | None = None  # the config before `tuning.golden` changed its layout
    # Each key that holds an interpolation, with its unresolved value.
    interpolations: dict[str, Any] = field(default_factory=dict)
    carried: set[str] = field(default_factory=set)  # those of them that a resume has changed
    # The ${hydra:...} values in use that depend on the command, and so cannot name a run.
    launch_values: set[str] = field(default_factory=set)
    unnumbered: Config | None = None  # the config with fixed stand-ins for those
    app_server: str | None = None  # the address of the running app that has composed the config
    # The keys that a preset has set, each with the preset's own names for it.
    from_preset: dict[str, list[str]] = field(default_factory=dict)
    points: int = 1  # how many of the command's could run side by side
    waiting: Waiting | None = None
    has_waited: bool = False  # a waiting run is planned again, as it starts
    chosen: dict[str, str] = field(default_factory=dict)  # the run for each ${best:...}
    # For one that is chosen later, by its stand-in: any of the runs that it will be chosen from.
    examples: dict[str, str] = field(default_factory=dict)

    @property
    def chosen_keys(self) -> list[str]:
        """The keys that the user has set, on the command line or in a file."""
        return [*self.typed, *self.written, *self.from_preset]

    def traced_to_preset(self, problem: str) -> str:
        """The problem, with the preset's own names for the key that it is about."""
        keys = keys_of(problem)
        if not (names := keys and self.from_preset.get(keys[0])):
            return problem
        return Problem(f"{problem} (the preset's {' and '.join(names)})", *keys)
