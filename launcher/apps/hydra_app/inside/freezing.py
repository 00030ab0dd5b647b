"""A point's frozen config: making it at the launch, and holding the run's config to it.

It is plain data in OmegaConf's syntax, with every value resolved that can be. What is left as an
interpolation belongs to the run, such as its folder or its rank, and the run resolves it.
"""

import enum
import os
import re
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from omegaconf import MISSING, Container, DictConfig, Node, OmegaConf, flag_override
from omegaconf.errors import InterpolationToMissingValueError

from launcher.apps.hydra_app.inside.messages import Compose, Composed
from launcher.apps.hydra_app.inside.partial import with_settled_parts
from launcher.apps.hydra_app.inside.resolvers import Calls, ResolverWatch
from launcher.config.best import with_stand_ins
from launcher.config.secrets import REFERENCE, as_from_variables
from launcher.config.values import Values, escaped, is_under, lookup, map_leaves
from launcher.wording import first_line


class NotPlain(Exception):
    """A resolver has returned an object, which cannot be stored."""


class Freezer:
    """Freezes one config into `composed`."""

    def __init__(self, watch: ResolverWatch, request: Compose, composed: Composed) -> None:
        self._watch, self._request, self._composed = watch, request, composed
        self._late: set[str] = set()

    def freeze(self, config: DictConfig) -> None:
        composed, watch, job = self._composed, self._watch, config.hydra.job
        late_variables = [*self._request.late_variables]
        with watch.watching(config, late_variables):
            # Of Hydra's own settings, only these can change a result.
            own, prefix = job.env_set, "hydra.job.env_set."
            names = (name for name in _content(own) if name not in job.env_copy)
            variables = {name: self._value(own, name, prefix + name) for name in names}
            late_variables += variables  # Hydra sets them around the function
            names = (name for name in _content(config) if name != "hydra")
            composed.config = {_name(x): self._value(config, x, str(_name(x))) for x in names}
            if variables:
                composed.config["hydra"] = {"job": {"env_set": variables}}
        composed.times = {",".join(x): watch.times[x] for x in watch.patterns & watch.times.keys()}

    def _value(self, parent: Container, name: Any, key: str) -> Any:
        node = _child(parent, name)
        raw = node._value()
        if isinstance(raw, dict):
            return {_name(x): self._value(node, x, f"{key}.{_name(x)}") for x in raw}
        if isinstance(raw, list | tuple):
            return [self._value(node, index, f"{key}.{index}") for index in range(len(raw))]
        if raw == MISSING:
            self._doubt(key, f"{key}=???: has no value yet; give one, as {key}=VALUE")
        elif isinstance(raw, str) and "${" in raw:
            return self._resolved(parent, name, key, raw)
        return raw if raw is None or type(raw) in (str, int, float, bool) else _literal(raw)

    def _resolved(self, parent: Container, name: Any, key: str, raw: str) -> Any:
        composed, calls = self._composed, Calls()
        if self._follows_a_late_key(raw):
            self._late.add(key)
            return raw
        self._watch.calls = calls
        try:
            value = plain(parent[name])
        except (NotPlain, InterpolationToMissingValueError):  # the open key has its own problem
            return self._left_to_the_run(key, raw)
        except Exception as error:
            if not calls.has_stand_in:
                reason = re.sub(
                    r"^\w+ raised while resolving interpolation: ", "", first_line(error)
                )
                self._doubt(key, f"{key}={raw}: {reason.rstrip('.')}; mend the interpolation")
            return self._left_to_the_run(key, raw)
        finally:
            composed.secret_variables += calls.secret_variables
            composed.reads_job_number |= calls.reads_job_number
        if not calls.is_late and any(node is _child(parent, name) for node in calls.drawn_by):
            composed.drawn[key] = value
        if calls.is_late or calls.drawn_by or is_under(key, *self._request.unchecked):
            self._late.add(key)
            return self._left_to_the_run(key, raw)
        composed.interpolations[key] = raw
        return value

    def _left_to_the_run(self, key: str, raw: str) -> str:
        """The other keys that it refers to are frozen themselves, but variables are not."""
        raw = with_stand_ins(raw) if self._watch.has_our_best else raw
        if is_under(key, *self._request.unchecked):
            return raw
        return with_settled_parts(raw, self._watch.settled_text)

    def _follows_a_late_key(self, raw: str) -> bool:
        """Most interpolations are such, as ${output_dir}/logs, and resolving them is slow."""
        return (
            raw.count("${") == 1 and raw.startswith("${") and raw[2 : raw.find("}")] in self._late
        )

    def _doubt(self, key: str, problem: str) -> None:
        if not is_under(key, *self._request.unchecked):
            self._composed.doubts.append((key, problem))


def plain(value: Any) -> Any:
    """A resolved value as plain data, in which text stays text."""
    if isinstance(value, Container):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, dict):
        return {_name(name): plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum | PurePath | bytes):
        return _literal(value)
    if value is None or type(value) in (str, int, float, bool):
        return escaped(value)
    raise NotPlain


def _literal(value: Any) -> str:
    return value.name if isinstance(value, enum.Enum) else str(value)


def _name(name: Any) -> Any:
    return _literal(name) if isinstance(name, enum.Enum | bytes) else name


def _content(node: Node) -> Any:
    return node._value()


def _child(parent: Container, name: Any) -> Any:
    node = _content(parent)[name]
    return node._value() if isinstance(node._value(), Node) else node  # inside a union


def pin(config: DictConfig, frozen: Values, drawn: Mapping[str, Any]) -> None:
    """Give a newly composed config its frozen values.

    What agrees already is left alone, so the app still gets its types and its interpolations.
    """
    values = {name: value for name, value in frozen.items() if name != "hydra"}
    values = map_leaves(lambda key, value: drawn.get(key, value), values)
    for _ in range(2):  # an interpolation may have agreed only by way of a value that did not
        _pin_inside(config, values, "", drawn)
    _pin_variables(config.hydra.job, lookup(frozen, "hydra.job.env_set") or {}, drawn)


def _pin_variables(job: DictConfig, frozen: Values, drawn: Mapping[str, Any]) -> None:
    """Hydra stores them in the run's folder, so a secret among them has to stay a reference."""
    variables = {name: drawn.get(f"hydra.job.env_set.{name}", x) for name, x in frozen.items()}
    copied = {name: f"${{oc.env:{name}}}" for name in job.env_copy if name in os.environ}
    with flag_override(job, "readonly", False):
        job.env_set = map_leaves(_with_variables, variables) | copied


def _pin_inside(node: Container, frozen: Any, prefix: str, drawn: Collection[str]) -> None:
    content = _content(node)
    names = {_name(x): x for x in content} if isinstance(content, dict) else {}
    for name in [names[x] for x in names if x not in frozen and f"{prefix}{x}" != "hydra"]:
        with flag_override(node, ["struct", "readonly"], False):
            del node[name]
    for stored, value in frozen.items() if isinstance(frozen, dict) else enumerate(frozen):
        name, key = names.get(stored, stored), f"{prefix}{stored}"
        is_there = isinstance(frozen, list) or stored in names
        raw: Any = _child(node, name)._value() if is_there else ...
        is_same_list = isinstance(raw, list | tuple) and isinstance(value, list)
        if key not in drawn and (
            (isinstance(raw, dict) and isinstance(value, dict))
            or (is_same_list and len(raw) == len(value))
        ):
            _pin_inside(_child(node, name), value, f"{key}.", drawn)
        elif key in drawn or not (is_there and _agrees(node, name, raw, value)):
            with flag_override(node, ["struct", "readonly"], False):
                node[name] = map_leaves(_with_variables, value)


def _agrees(parent: Container, name: Any, raw: Any, frozen: Any) -> bool:
    expected = map_leaves(_revealed, frozen)
    if _is_same(raw, expected, frozen):
        return True
    try:
        return _is_same(plain(parent[name]), expected, frozen)
    except NotPlain:
        return str(raw) == expected
    except Exception:  # it cannot be resolved here, where the frozen value needs no resolving
        return False


def _is_same(value: Any, expected: Any, frozen: Any) -> bool:
    """By `repr`, for which 1 is not 1.0 and NaN is NaN. A secret's variable keeps no type."""
    is_secret = isinstance(frozen, str) and REFERENCE.fullmatch(frozen)
    return repr(str(value) if is_secret else value) == repr(expected)


def _revealed(_: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return REFERENCE.sub(lambda found: os.environ.get(found[1], found[0]), value)


def _with_variables(_: str, value: Any) -> Any:
    return as_from_variables(value) if isinstance(value, str) else value
