"""Where a config may hold what is filled in only by the worker: secrets, and the run's folder."""

import re
from collections.abc import Iterator

from launcher.config.fields import Key
from launcher.config.hiding import SHELL_LINES
from launcher.config.inputs import is_path_key
from launcher.config.run_values import PLACEHOLDER
from launcher.config.schema import OWN, cluster_schema, has_own_mark, keys_with, kind_of, kinds
from launcher.config.secrets import REFERENCE, references
from launcher.config.values import Values, is_under, leaves, lookup, map_leaves
from launcher.errors import Problem


def misplaced(values: Values) -> Iterator[str]:
    for key, value in leaves(values, into_lists=True):
        if not (isinstance(value, str) and "${" in value):
            continue
        if has_own_mark(values, key, Key.ARGUMENT):
            continue
        if PLACEHOLDER.search(value):
            yield Problem(
                f"{key}: takes a run's folder from ${{hydra:...}}, which only task.args and "
                "task.command of a script can, since the rest is needed before the folder exists",
                key,
            )
        elif REFERENCE.search(value) and not _may_be_secret(values, key):
            yield Problem(
                f"{key}={value}: would write a secret down; only a script's arguments, those of "
                "your own classes and cluster.setup take one, and cluster.env passes a variable on",
                key,
            )


def _may_be_secret(values: Values, key: str) -> bool:
    overlaid = key.partition(".")[2] if is_under(key, *keys_with(Key.OVERLAY)) else key
    group, name, *_ = *overlaid.split("."), ""
    if kind_of(values.get(group)) != OWN or OWN not in kinds().get(group, {}):
        return is_under(key, SHELL_LINES)
    return name not in (OWN, *kinds()[group][OWN].model_fields) and not is_path_key(name)


def pass_secrets_to_jobs(values: Values) -> None:
    """Add the secrets' variables to a queue's `cluster.env`, and let its shell lines read them."""
    if not cluster_schema(values).is_queued:
        return
    cluster, listed = values["cluster"], lookup(values, "cluster.env") or []
    variables = [variable for _, variable in references(values)]
    if variables and isinstance(listed, str | list):
        own = [listed] if isinstance(listed, str) else listed
        cluster["env"] = [*own, *(name for name in dict.fromkeys(variables) if name not in own)]
        if "setup" in cluster:
            cluster["setup"] = map_leaves(lambda _, line: _for_a_shell(line), cluster["setup"])


def _for_a_shell(line: object) -> object:
    def expansion(found: re.Match[str]) -> str:
        before = re.sub(r"""'[^']*'|"[^"]*"|\\.""", "", found.string[: found.start()])
        quote = next((letter for letter in before if letter in "'\""), "")
        return f"${{{found[1]}}}" if quote == '"' else f'{quote}"${{{found[1]}}}"{quote}'

    return REFERENCE.sub(expansion, line) if isinstance(line, str) else line
