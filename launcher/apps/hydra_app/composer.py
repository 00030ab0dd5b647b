"""Composing a point of a Hydra app: the launcher's keys here, and the app's by the app itself."""

import functools
import hashlib
import itertools
import os
import pickle
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from launcher.apps.hydra_app.client import AppServer
from launcher.apps.hydra_app.entry_point import refuse_if_no_hydra_app
from launcher.apps.hydra_app.inside.messages import Compose, Composed, ListOptions, ReadSweeper
from launcher.apps.hydra_app.settings import AppLaunch, HydraAppSettings
from launcher.config.app_lines import APP_CONFIG, as_app_line, as_typed, split_lines
from launcher.config.compose import Composer, pass_secrets_to_jobs
from launcher.config.context import PlanContext
from launcher.config.fields import Key, listed
from launcher.config.hiding import HINTS, Hider
from launcher.config.override_lines import key_of, override_value, without_secrets
from launcher.config.resolvers import JOB_NUMBER, RunValues
from launcher.config.schema import Config, has_mark, root_app
from launcher.config.secrets import (
    MIN_MASKED_LENGTH,
    OWN_PREFIX,
    REFERENCE,
    as_from_variables,
    environment_for,
    masked,
    reference_to,
)
from launcher.config.values import Values, format_value, is_under, leaves, lookup, map_leaves
from launcher.errors import InputError, Problem, refuse
from launcher.experiment.origin import Origin
from launcher.workers.allocation import allocate

CHOICE = f"task={HydraAppSettings.TARGET}"
# The launcher's keys that mean something for an app, unless their marks say otherwise.
OWN_KEYS = (*Config.model_fields.keys() - {"seed", "task"}, "experiment", JOB_NUMBER)
OWN_KEYS += ("task.unchecked", "task.grace_seconds")
# Hydra's keys for what the launcher does in its place, each with the way to say it.
TAKEN_OVER = {
    ("hydra/launcher", "hydra.launcher"): "cluster=... before --",
    ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"): "output_dir and name before --",
}
DIRECTIONS = {"minimize": "min", "maximize": "max"}


class HydraAppComposer(Composer):
    """`server` is given if the app is running already. Otherwise it is started at first need."""

    unchecked_key = "task.unchecked"

    def __init__(
        self, config_dirs: Sequence[str], origin: Origin, server: AppServer | None = None
    ) -> None:
        super().__init__(config_dirs, origin.config_name, origin.working_dir)
        self._origin, self._running, self._own_lines = origin, server, list[str]()
        self._failure: InputError | None = None
        self._own_values = functools.lru_cache(1024)(self._compose_own)
        self._app_options = functools.cache(lambda group: self._server.ask(ListOptions(group)))
        self._expected: Iterator[Sequence[str]] = iter(())
        self._secrets_seen: dict[str, dict[str, list[str]]] = {}

    def options(self, group: str) -> list[str]:
        own = group.removeprefix(f"{APP_CONFIG.replace('.', '/')}/")
        return super().options(group) if own == group else self._app_options(own) or []

    def is_group(self, group: str) -> bool:
        own = group.removeprefix(f"{APP_CONFIG.replace('.', '/')}/")
        return super().is_group(group) if own == group else self._app_options(own) is not None

    def prepare(self, lines: Sequence[str]) -> None:
        """Refuse what is quick to see, and then start the app."""
        self._own_lines, apps = split_lines(lines)
        refuse([*_misplaced_keys(self._own_lines), *_keys_taken_over(apps)])
        self._server.ask(ReadSweeper([x for x in apps if key_of(x) == "hydra.searchpath"]))

    def expect(self, points: Iterable[Sequence[str]]) -> None:
        self._expected = itertools.islice(points, 1, None)

    def declared_sweep(self, lines: Sequence[str]) -> tuple[list[str], bool]:
        """The app's `hydra.sweeper.params`. Those of Hydra's Optuna sweeper make a search."""
        own, apps = split_lines(lines)
        declared, is_multirun = super().declared_sweep([CHOICE, *own])
        try:
            sweeper, asks = self._server.ask(ReadSweeper([*map(as_from_variables, apps)]))
        except InputError:
            return declared, is_multirun  # composing will say why
        params = (sweeper.get("params") or {}).items()
        declared += [without_secrets(as_app_line(f"{key}={text}")) for key, text in params]
        if "n_trials" in sweeper and "optuna" in sweeper["_target_"]:
            refuse(_beyond_our_search(sweeper))
            declared.append(f"search.trials={sweeper['n_trials']}")
        elif "BasicSweeper" not in (name := sweeper.get("_target_", "BasicSweeper")):
            raise InputError(
                f"hydra/sweeper: {name} chooses its own points; run the app itself, with -m "
                "hydra/launcher=accel"
            )
        return declared, is_multirun or asks

    def compose(
        self,
        lines: Sequence[str],
        problems: list[str],
        context: PlanContext | None = None,
        run_values: RunValues | None = None,
    ) -> Values:
        context, (own, apps) = context or PlanContext(), split_lines(lines)
        pickled, own_problems, own_context = self._own_values(tuple(own))
        problems += own_problems
        context.typed, context.interpolations = own_context.typed, dict(own_context.interpolations)
        values = pickle.loads(pickled)
        self._add_app(values, apps, RunValues.of(own).number, problems, context)
        return values

    def amend(
        self,
        frozen: Values,
        lines: Sequence[str],
        problems: list[str],
        interpolations: Mapping[str, Any] = {},
        context: PlanContext | None = None,
    ) -> Values:
        """The app is asked only if its own overrides change."""
        context, (own, apps) = context or PlanContext(), split_lines(lines)
        refuse([*_misplaced_keys(own), *_keys_taken_over(apps)])
        task = dict(frozen["task"])
        stored = {key: task.pop(key) for key in ("app_config", "app_launch")}
        of_the_app = {key: x for key, x in interpolations.items() if is_under(key, APP_CONFIG)}
        others = {key: x for key, x in interpolations.items() if key not in of_the_app}
        values = super().amend(frozen | {"task": task}, own, problems, others, context)
        if not apps:
            values["task"] |= stored
            context.interpolations |= of_the_app
        else:
            before, keys = AppLaunch(**stored["app_launch"]), set(map(key_of, apps))
            added = {key_of(line) for line in before.overrides if re.match(r"\+\w", line)}
            apps = [line for line in apps if not (line.startswith("~") and key_of(line) in added)]
            apps = [*(line for line in before.overrides if key_of(line) not in keys), *apps]
            self._add_app(values, apps, before.number, problems, context)
            problems += self._edited_meanwhile(stored["app_config"], before, values, keys)
            launch = values["task"]["app_launch"]
            launch["times"] |= before.times
            launch["drawn"] |= {k: x for k, x in before.drawn.items() if k in launch["drawn"]}
            launch["output_dir"] = before.output_dir
        pass_secrets_to_jobs(values)
        return values

    def _edited_meanwhile(
        self, frozen: Values, before: AppLaunch, amended: Values, typed: Collection[str]
    ) -> Iterator[str]:
        """The values that a resume would take from edited files or variables, without a word."""
        again, context = amended | {"task": dict(amended["task"])}, PlanContext()
        try:
            self._add_app(again, before.overrides, before.number, [], context)
        except InputError:  # the new overrides mend that
            return
        now, new = (dict(leaves(each["task"]["app_config"])) for each in (again, amended))
        derived = [
            as_typed(key)
            for key, text in context.interpolations.items()
            if not re.fullmatch(r"\$\{oc\.env:[^$]*", text)
        ]
        for key, was in leaves(frozen):
            is_edited = key in now and repr(was) != repr(now[key]) == repr(new.get(key))
            is_asked_for = is_under(key, *typed) or any(
                is_under(x, key) for x in (*typed, *derived)
            )
            if is_edited and not (is_asked_for or key.startswith("hydra.runtime.")):
                old, edited = (override_value(x) for x in (was, now[key]))
                yield (
                    f"{key}: was {old}, and the app's files or variables now give {edited}; add "
                    f"{key}={old} to keep it, or {key}={edited}"
                )

    @property
    def _server(self) -> AppServer:
        if self._running is None:
            if self._failure:
                raise InputError(*self._failure.problems)
            try:
                refuse_if_no_hydra_app(self._origin.app_command, self._origin.start_dir)
                self._running = AppServer.start(
                    self._origin, self._variables_of_a_worker(), self._warm_up
                )
            except InputError as error:
                self._failure = error
                raise
        return self._running

    def _variables_of_a_worker(self) -> dict[str, str]:
        """The app is imported as a run would import it, so that runs can be forked from it."""
        typed = dict(line.partition("=")[::2] for line in self._own_lines)
        workers = (
            self._own_so_far("cluster.workers")
            if self.config_dirs
            else typed.get("cluster.workers")
        )
        allocation = allocate(int(str(workers)) or 1 if str(workers).isdecimal() else 1, 0)[0]
        # An app that starts JAX on import must not take the memory that its runs need.
        return {**allocation.environment, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def _own_so_far(self, key: str) -> Any:
        """One of the launcher's values, as far as it can be told before the sweep is expanded."""
        with suppress(InputError):  # composing will say why
            return lookup(pickle.loads(self._own_values(tuple(self._own_lines))[0]), key)

    def _warm_up(self) -> None:
        """Read the launcher's own files and build its schemas, while the app is importing."""
        self._own_so_far("name")
        root_app().schema.model_rebuild()

    def _compose_own(self, lines: tuple[str, ...]) -> tuple[bytes, list[str], PlanContext]:
        problems, context = list[str](), PlanContext()
        values = super().compose([CHOICE, *lines], problems, context)
        return pickle.dumps(values), problems, context

    def _add_app(
        self,
        values: Values,
        lines: Sequence[str],
        number: int,
        problems: list[str],
        context: PlanContext,
    ) -> None:
        task, origin = values["task"], self._origin
        unchecked = [*map(str, listed(task.get("unchecked") or []))]
        exported = re.findall(r"\b(\w+)=", format_value(lookup(values, "cluster.setup") or ""))

        def request(lines: Sequence[str]) -> Compose:
            secrets = environment_for({"lines": list(lines)})
            return Compose([*map(as_from_variables, lines)], unchecked, exported, secrets)

        following = next(self._expected, None)
        try:
            composed = self._server.ask(
                request(lines), following and request(split_lines(following)[1])
            )
        except InputError as error:
            raise InputError(*problems, *error.problems) from None
        problems += self._with_way_out(composed.doubts, unchecked)
        config = self._without_secrets(composed)
        launch = AppLaunch(
            overrides=list(lines),
            number=number,
            times=composed.times,
            drawn=composed.drawn,
            secrets=[reference_to(x) for x in set(composed.secret_variables) if x in os.environ],
            config_dirs=composed.config_dirs,
            direction=DIRECTIONS.get(str(composed.sweeper.get("direction"))),
        )
        own = {"app_config": config, "app_launch": vars(launch)}
        task |= {"command": list(origin.app_command), **_as_in_the_project(own, origin)}
        context.interpolations |= {
            f"{APP_CONFIG}.{key}": text
            for key, text in composed.interpolations.items()
            if not HINTS.search(text) or "${secret:" not in str(lookup(config, key, "${secret:"))
        }
        context.launch_values = {"job.num"} if composed.reads_job_number else set()
        context.app_server = self._server.address
        pass_secrets_to_jobs(values)

    def _with_way_out(self, doubts: Sequence[tuple[str, str]], unchecked: list[str]) -> list[str]:
        if not doubts:
            return []
        keys = ",".join(dict.fromkeys([*unchecked, *(key for key, _ in doubts)]))
        place = " before --" if self.unchecked_key.startswith("task.") else ""
        advice = f"If the app means it so, add '{self.unchecked_key}=[{keys}]'{place}"
        *others, last = (masked(problem) for _, problem in doubts)
        return [*others, f"{last}\n    {advice}"]

    def _without_secrets(self, composed: Composed) -> Values:
        """Each combination of options has variables of its own, so its runs stay apart."""
        if not HINTS.search(repr(composed.config)):
            return composed.config
        source = hashlib.sha256(repr(sorted(composed.choices.items())).encode()).hexdigest()[:6]
        hider = Hider(f"app_{source}", seen=self._secrets_seen.setdefault(source, {}))

        def finish(key: str, value: Any) -> Any:
            if not isinstance(value, str):
                return value
            # The app reads its variables itself, perhaps after loading a .env file.
            value = re.sub(rf"\$\{{secret:(?!{OWN_PREFIX})", "${oc.env:", value)
            is_derived = any(is_under(key, each) for each in composed.interpolations)
            for secret, reference in hider.hidden.items() if is_derived else ():
                if len(secret) >= MIN_MASKED_LENGTH and not REFERENCE.fullmatch(value):
                    value = value.replace(secret, reference)
            return value

        hidden = {
            name: hider.in_value(section, f"{APP_CONFIG}.{name}")
            for name, section in composed.config.items()
            if HINTS.search(repr((name, section)))
        }
        return map_leaves(finish, composed.config | hidden)


def _as_in_the_project(values: Values, origin: Origin) -> Values:
    """An app that runs from a snapshot finds its root there, which must not rename its runs."""
    if (snapshot := origin.snapshot) is None:
        return values

    def original(_: str, value: Any) -> Any:
        return snapshot.with_original_paths(f"{value}/")[:-1] if isinstance(value, str) else value

    return map_leaves(original, values)


def _beyond_our_search(sweeper: Values) -> Iterator[str]:
    unknown = [key for key in ("search_space", "custom_search_space") if sweeper.get(key)]
    several = isinstance(direction := sweeper.get("direction"), list) and len(direction) > 1
    for key in [*unknown, *["direction"] * several]:
        yield (
            f"hydra.sweeper.{key}={format_value(sweeper[key])}: needs Hydra's own sweeper; run the "
            "app itself, with -m hydra/launcher=accel"
        )


def _misplaced_keys(lines: Sequence[str]) -> Iterator[str]:
    for line in lines:
        key = key_of(line)
        is_trainers = has_mark(key, Key.TRAINER_ONLY | Key.TRAINING_ONLY)
        if is_trainers or key == "eval.max_examples" or not is_under(key, *OWN_KEYS):
            sections = ", ".join(sorted(x for x in OWN_KEYS if x not in (JOB_NUMBER, "experiment")))
            yield Problem(
                f"{line}: does nothing for a Hydra app; if it is the app's, put it after the "
                f"command. Before -- stand: {sections}",
                key,
            )


def _keys_taken_over(lines: Sequence[str]) -> Iterator[str]:
    for line in lines:
        for keys, way_out in TAKEN_OVER.items():
            if is_under(key_of(line), *keys):
                yield f"{line}: is the launcher's to decide; set {way_out}"
