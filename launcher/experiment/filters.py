"""`--where` and `--group-by`: a run's keys and metrics by the names that users type."""

import operator
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from launcher.config.app_lines import APP_CONFIG, as_typed
from launcher.config.override_lines import key_of
from launcher.config.schema import kind_of, kinds
from launcher.config.values import format_value
from launcher.errors import InputError, nearest
from launcher.experiment.results import Result, is_foreign, own_values

ORDERINGS: Mapping[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
CONDITION = re.compile(r"\s*(.+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)


@dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    text: str

    @classmethod
    def parse(cls, typed: str) -> Self:
        if not (found := CONDITION.fullmatch(typed)):
            raise InputError(
                f"--where {typed}: should be KEY=VALUE, or have one of != < <= > >=; put it in "
                "quotes, since a shell reads < and > itself"
            )
        if found[2] in ORDERINGS and _number(found[3]) is None:
            raise InputError(f"--where {typed}: {found[2]} compares numbers; use = or != for text")
        return cls(*found.groups())

    def holds(self, values: Mapping[str, Any], typed: Mapping[str, str]) -> bool:
        """`typed` has the run's overrides, since a path is stored in another form."""
        if self.sign in ORDERINGS:
            number = _number(values.get(self.key))
            return number is not None and ORDERINGS[self.sign](number, float(self.text))
        forms = [each[self.key] for each in (values, typed) if self.key in each]
        choices = [self.text] if self.text[:1] in "[{'\"" else [self.text, *self.text.split(",")]
        choices = [each.strip() for each in choices]
        if self.key == "folder":
            forms += [os.path.realpath(each) for each in forms if isinstance(each, str)]
            choices += [os.path.realpath(each) for each in choices]
        is_equal = any(_is_equal(form, each) for form in forms for each in choices)
        return is_equal != (self.sign == "!=")


def matching(results: Sequence[Result], where: Sequence[str]) -> list[Result]:
    """The runs that meet all conditions."""
    if not (conditions := [*map(Condition.parse, where)]):
        return list(results)
    values = [*map(values_by_name, results)]
    for typed, condition in zip(where, conditions, strict=True):
        refuse_unknown(f"--where {typed}", condition.key, values)
    return [
        result
        for result, own in zip(results, values, strict=True)
        if all(condition.holds(own, _typed_values(result)) for condition in conditions)
    ]


def values_by_name(result: Result) -> dict[str, Any]:
    """Of two with one name, a Hydra app's key wins over the launcher's, and that over a metric."""
    config, status = own_values(result), result.status
    of_the_app = {as_typed(key): x for key, x in config.items() if key.startswith(APP_CONFIG)}
    groups = (group for group in kinds() if not is_foreign(group, result))
    options = {group: kind_of(result.config.get(group)) for group in groups}
    options |= {k: x for k, x in _typed_values(result).items() if not x.startswith("{")}
    own = {"run": result.run.path.name, "folder": str(result.experiment.path)}
    own |= {"state": status.state}
    columns = {"steps": status.steps_done, **own, **status.metrics, **result.settings}
    return columns | options | config | of_the_app


def refuse_unknown(subject: str, key: str, values: Sequence[Collection[str]]) -> None:
    if values and not any(key in each for each in values):
        known = dict.fromkeys(name for each in values for name in each)
        endings = [name for name in known if name.endswith(f".{key}")]
        by_last_word = {name.rpartition(".")[2]: name for name in reversed(known)}
        found = nearest(key, endings or [*known, *by_last_word])
        meant = found if found in known else by_last_word[found]
        raise InputError(f"{subject}: no run has the key or metric {key}; did you mean {meant}?")


def _typed_values(result: Result) -> dict[str, str]:
    lines = (line for line in result.provenance.overrides if not line.startswith("~"))
    return {as_typed(key_of(line)): line.partition("=")[2] for line in lines}


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return None


def _is_equal(value: Any, text: str) -> bool:
    """A number equals any spelling of it. Text, such as a version 1.10, has to be the same."""
    if type(value) in (int, float):
        return str(value) == text or value == _number(text)
    if value is None or isinstance(value, bool):
        return format_value(value) == text.lower()
    if isinstance(value, list) and text.startswith("[") and text.endswith("]"):
        items = [each.strip() for each in text[1:-1].split(",") if each.strip()]
        if len(items) == len(value) and all(map(_is_equal, value, items)):
            return True
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return format_value(value) in (text, text[1:-1] if is_quoted else text)
