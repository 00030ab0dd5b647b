"""Finding the secrets in overrides and config values, and leaving references in their place."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.config.fields import Key, invalid
from launcher.config.schema import has_mark, keys_with, load_all_clusters, open_groups
from launcher.config.secrets import (
    MIN_MASKED_LENGTH,
    REFERENCE,
    as_from_variables,
    is_credential_name,
    is_secret_name,
    move_to_environment,
)
from launcher.config.typed_text import text_of, value_of
from launcher.config.values import Values, is_under, leaves, map_leaves

# These are Hydra's syntax in a file. A sweep's lines are searched as overrides, in sources.py.
HYDRAS_KEYS = ("defaults", "hydra.sweeper.params")
# Text without any of these holds no secret.
HINTS = re.compile(r"token|key|pass|pwd|_pat(?!h)|secret|credential|authorization|bearer|://", re.I)
# A shorter number under `key` or `token` is a seed or a token's id.
MIN_SECRET_DIGITS = 11
MIN_PASSWORD_DIGITS = 4

_FROM_VARIABLE = re.compile(r"(?<!\\)\$\{\s*oc\.env:")
_WITH_DEFAULT = re.compile(r"""(\$\{oc\.env:(\w+), *)(["']?)([^"'${}]+)\3\}""")
_NUMBER = re.compile(r"-\d+|[-+]?\d*\.\d+(e[-+]?\d+)?|[-+]?\de[-+]?\d\d?")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[[A-Z_]+\]")
_SHELL_EXPANSION = re.compile(r"\$[A-Z_]+\b|\$[({]|`")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+""", re.DOTALL)
_FLAG = re.compile(r"--?(?!-|no[-_])[\w.-]+")
_ASSIGNMENT = re.compile(r"([-+]*[\w.-]+)=(.+)", re.DOTALL)
_NAMED_IN_TEXT = re.compile(
    r"""(?<![\w.-]) (?: (--?\w[\w.-]*) [ \t]+ (?!-) | ([\w.-]+) = | "([\w.-]+)" : [ ]* (?=") )
    (?= (["']?) ( (?<=")[^"]+ | (?<=')[^']+ | (?:\$\{[^}]*\}|[^\s"'&;])+ ) )""",
    re.VERBOSE,
)
_PASSWORD_IN_TEXT = re.compile(r"(://[^:/@\s]*:(?=[^/\s]+@)|\bBearer (?=\S{8}))([^\s\"'@]+)")


class Hider:
    """Hides the secrets of one source: the command line, or the file that `source` names.

    Where one place may have other values for other points, `seen` keeps their variables apart.
    """

    def __init__(
        self, source: str = "", suffix: str = "", seen: dict[str, list[str]] | None = None
    ) -> None:
        self._source, self._suffix = source, suffix
        self._seen = {} if seen is None else seen
        self.hidden: dict[str, str] = {}  # each value, and its reference

    def in_value(self, value: Any, key: str, is_secret: bool = False) -> Any:
        """A copy with references for secrets. `is_secret` holds for all inside `credentials`."""
        if is_under(key, "cluster") and HINTS.search(repr(value)):
            load_all_clusters()  # any of them may have a key that takes a command
        commands = keys_with(Key.COMMAND | Key.SHELL)
        may_hold_commands = any(is_under(command, key) for command in commands)
        is_for_hydra = key.endswith(("_target_", "_partial_")) or is_under(key, *HYDRAS_KEYS)
        if is_for_hydra or (has_mark(key, Key.NO_SECRET) and not may_hold_commands):
            return value
        if isinstance(value, dict):
            is_secret = is_secret or is_credential_name(key)
            return {
                name: self.in_value(item, f"{key}.{name}".removeprefix("."), is_secret)
                for name, item in value.items()
            }
        if isinstance(value, list):
            if is_secret or is_secret_name(key):
                return [self.in_value(item, key, is_secret) for item in value]
            return self._in_words(value, key)
        if isinstance(value, str):
            value = self._in_defaults(value, key, is_secret or is_secret_name(key))
        if is_secret or is_secret_name(key):
            is_number = re.fullmatch(r"\d+", text_of(value))  # in `credentials`, maybe a port
            return self._hide(value, key, is_credential_name(key) or (is_secret and not is_number))
        if not isinstance(value, str):
            return value
        is_command = key in keys_with(Key.COMMAND)
        return self._in_command_line(value, key) if is_command else self.in_text(value, key)

    def in_text(self, text: str, key: str) -> str:
        """Secrets inside longer text: `--token X`, `API_KEY=X`, a URL's password."""
        pieces, end = [], 0
        for found in _NAMED_IN_TEXT.finditer(text):
            name = found[1] or found[2] or found[3]
            # A bare `key=` is more often Python's, or an example, than a secret's.
            if found.start() >= end and name != "key" and is_secret_name(name):
                pieces += [text[end : found.start(5)], self._hide_named(found[5], key, name)]
                end = found.end(5)
        return _PASSWORD_IN_TEXT.sub(
            lambda found: found[1] + self._hide_named(found[2], key, "password"),
            "".join([*pieces, text[end:]]),
        )

    def _in_defaults(self, text: str, key: str, is_secret: bool) -> str:
        """The fallback in `${oc.env:HF_TOKEN,hf_abc}` is a secret too."""

        def replace(found: re.Match[str]) -> str:
            if not (is_secret or is_secret_name(found[2])):
                return found[0]
            hidden = self._hide(found[4], f"{key}.{found[2]}", is_credential=False)
            return found[0] if hidden == found[4] else f"{found[1]}{hidden}}}"

        return _WITH_DEFAULT.sub(replace, text)

    def _in_words(self, words: Sequence[Any], key: str) -> list[Any]:
        hidden = []
        for index, word in enumerate(words):
            flag = str(words[index - 1]) if index else ""
            is_after_flag = _FLAG.fullmatch(flag) and not re.match(r"--|-\w$", str(word))
            found = _ASSIGNMENT.fullmatch(word) if isinstance(word, str) else None
            if isinstance(word, dict | list):
                word = self.in_value(word, f"{key}.{index}")
            elif is_after_flag and is_secret_name(flag):
                word = self._hide_named(word, key, flag)
            elif found and is_secret_name(found[1]) and not _is_several_words(found[2], key):
                word = f"{found[1]}={self._hide_named(found[2], key, found[1])}"
            elif isinstance(word, str):
                word = self.in_text(word, key)
            hidden.append(word)
        return hidden

    def _in_command_line(self, line: str, key: str) -> str:
        """Only the words that change are quoted anew."""
        words = ["".join(shlex.split(quoted)) for quoted in _SHELL_WORD.findall(line)]
        pairs = zip(words, self._in_words(words, key), strict=True)

        def replace(found: re.Match[str]) -> str:
            old, new = next(pairs)
            is_simple = re.fullmatch(r"[^\s'\"\\]+", new)
            return found[0] if new == old else new if is_simple else shlex.quote(new)

        return _SHELL_WORD.sub(replace, line)

    def _hide_named(self, value: Any, key: str, name: str) -> Any:
        text = text_of(value)
        is_for_a_shell = has_mark(key, Key.SHELL) and re.search(r"[$`\\]|^~", text)
        if (is_for_a_shell or _SHELL_EXPANSION.match(text)) and not _FROM_VARIABLE.search(text):
            return value
        return self._hide(value, f"{key}.{name.lstrip('+-')}", is_credential_name(name))

    def _hide(self, value: Any, place: str, is_credential: bool) -> Any:
        text = text_of(value)
        # Hydra's plugins read their keys themselves, so those get an ordinary interpolation.
        is_for_hydra = is_under(place, "hydra")
        if "${" in text:
            return value if is_for_hydra else _FROM_VARIABLE.sub("${secret:", text)
        if isinstance(value_of(value), bool | None) or not self._takes(text, place, is_credential):
            return value
        if text not in (values := self._seen.setdefault(place, [])):
            values.append(text)
        number = str(values.index(text) + 1) if values[0] != text else ""
        name = ".".join(filter(None, [self._source, place, number])) + self._suffix
        reference = move_to_environment(text, name)
        self.hidden[text] = as_from_variables(reference) if is_for_hydra else reference
        return self.hidden[text]

    def _takes(self, text: str, place: str, is_credential: bool) -> bool:
        if text.isdecimal():
            return len(text) >= (MIN_PASSWORD_DIGITS if is_credential else MIN_SECRET_DIGITS)
        if text.lower() in ("", "???", "true", "false", "none", "null") or _NUMBER.fullmatch(text):
            return False
        return is_credential or not _SPECIAL_TOKEN.fullmatch(text)


class _Finder(Hider):
    has_found = False

    def _takes(self, text: str, place: str, is_credential: bool) -> bool:
        self.has_found |= super()._takes(text, place, is_credential)
        return False


def has_secrets(content: Any) -> bool:
    """Whether hiding would find a secret. The environment is left as it is."""
    finder = _Finder()
    finder.in_value(content, "")
    return finder.has_found


@dataclass
class ResolverOutputs:
    """What resolvers have returned while one config was resolved."""

    plain: set[str] = field(default_factory=set)  # declared to be no secret
    foreign: set[str] = field(default_factory=set)  # from a variable, or from the user's code


class _ResolvedHider(Hider):
    """Hides what resolvers return. A secret taken from a stored key is reported as `exposed`."""

    def __init__(self, outputs: ResolverOutputs, seen: dict[str, list[str]]) -> None:
        super().__init__("resolved", seen=seen)
        self._outputs = outputs
        self.exposed: list[str] = []

    def _takes(self, text: str, place: str, is_credential: bool) -> bool:
        if text in self._outputs.plain or not super()._takes(text, place, is_credential):
            return False
        is_foreign = any(x and (x in text or text in x) for x in self._outputs.foreign)
        self.exposed += [place] if is_credential and not is_foreign else []
        return is_foreign


def _is_several_words(text: str, key: str) -> bool:
    """Whether a value runs on into a command, as in `sh -c 'TOKEN=x python train.py'`."""
    return has_mark(key, Key.SHELL) or bool(re.search(r"\s\S*[-./]\w|^['\"]", text))


def hidden_after_resolving(
    resolved: Values,
    raw: Values,
    outputs: ResolverOutputs,
    seen: dict[str, list[str]],
    problems: list[str],
) -> Values:
    """Hide the secrets that interpolations have produced, in every key that has taken them up."""
    hider, written = _ResolvedHider(outputs, seen), dict(leaves(raw, into_lists=True))
    sections = (*open_groups(), *keys_with(Key.OVERLAY))
    groups = {key: hider.in_value(resolved[key], key) for key in sections if key in resolved}
    problems += [
        invalid(
            key, written[key], f"takes a secret from a key that is stored; give it to {key} itself"
        )
        for key in hider.exposed
        if "${" in str(written.get(key))
    ]

    def replace(key: str, item: Any) -> Any:
        if isinstance(item, str) and item != written.get(key):
            for secret, reference in hider.hidden.items():
                if len(secret) >= MIN_MASKED_LENGTH and not REFERENCE.fullmatch(item):
                    item = item.replace(secret, reference)
        return item

    return map_leaves(replace, resolved | groups) if hider.hidden else resolved


def by_reference(text: str) -> str:
    """With `${secret:...}` for each `${oc.env:...}` of a secret, for stock Hydra to store."""
    return re.sub(
        r"(?<!\\)\$\{oc\.env:(\w+)",
        lambda x: f"${{secret:{x[1]}" if is_secret_name(x[1]) else x[0],
        text,
    )


def with_earlier_references(new: Any, old: Any) -> Any:
    """A secret that is given again is no change, so it goes to the variable that the run knows."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: with_earlier_references(item, old.get(name)) for name, item in new.items()}
    if isinstance(new, str) and isinstance(old, list) and REFERENCE.search(new):
        words = with_earlier_references(shlex.split(new), old)
        return old if words == old else new
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(with_earlier_references, new, old))
    variables = REFERENCE.findall(new) if isinstance(new, str) else []
    if not variables or new == old or not all(name in os.environ for name in variables):
        return new
    if REFERENCE.sub(lambda found: os.environ[found[1]], new) == str(old):
        return old  # the run was frozen with the value itself
    if isinstance(old, str) and REFERENCE.split(new)[::2] == REFERENCE.split(old)[::2]:
        for earlier, variable in zip(REFERENCE.findall(old), variables, strict=True):
            os.environ[earlier] = os.environ[variable]
        return old
    return new
