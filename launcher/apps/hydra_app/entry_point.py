"""Telling from a command's files, without running it, whether it leads to `@hydra.main`.

Any other program would train while the launcher waits for it to answer.
"""

import ast
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.config.app_command import program_index
from launcher.errors import InputError
from launcher.experiment.project_files import read_source
from launcher.experiment.used_code import python_path

HYDRA_MAIN = re.compile(
    r"^[^#\n]*(\bhydra\.main\(|@\w*\.?main\(\s*(config_|version_base)|\b_run_hydra\()", re.M
)
# How many imports may lie between the program and that decorator.
MAX_DEPTH = 3


def refuse_if_no_hydra_app(command: Sequence[str], working_dir: str) -> None:
    here, index = Path(working_dir), program_index(command)
    if (program := shutil.which(command[0]) or shutil.which(here / command[0])) is None:
        raise InputError(
            f"{command[0]}: there is no such program on PATH, or it is not executable; write the "
            "command after -- as you would in a shell"
        )
    prefixes = [Path(program).absolute().parents[1], Path(sys.prefix), here / ".venv"]
    roots = [here, here / "src", *python_path()]
    roots += [path for prefix in prefixes for path in prefix.glob("lib/python*/*-packages")]
    name = command[index]
    if index and command[index - 1] in ("-m", "--module"):
        files = [*_module(name, roots), *_module(f"{name}.__main__", roots)]
    else:
        places = [here / name, shutil.which(name), *(x / "bin" / name for x in prefixes)]
        files = [Path(place) for place in places if place and Path(place).is_file()][:1]
    if not files:
        raise InputError(f"{name}: there is no such file or module; check the name")
    if not _leads_to_hydra(files, [files[0].parent, *roots]):
        line = shlex.quote(f"task.command={shlex.join(command)}")
        raise InputError(
            f"{shlex.join(command)}: is no Hydra app, since it has no @hydra.main; launch any "
            f"other program as task=script {line}"
        )


def _leads_to_hydra(files: Sequence[Path], roots: Sequence[Path]) -> bool:
    seen = set(files)
    for _ in range(MAX_DEPTH + 1):
        if any(HYDRA_MAIN.search(read_source(file)) for file in files):
            return True
        found = {inner for file in files for inner in _leads_to(file, roots)}
        files = [
            file for file in found - seen if "/hydra/" not in str(file).partition("-packages")[2]
        ]
        seen |= found
    return False


def _leads_to(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """The modules that a Python file imports, or the programs that a shell script names."""
    text = read_source(file)
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        for script, module in re.findall(r"([\w./-]+\.py)\b|-m +([\w.]+)", text):
            yield from filter(Path.is_file, (root / script.lstrip("/") for root in roots))
            yield from _module(module, roots) if module else ()
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (x for alias in node.names for x in _module(alias.name, roots))
        elif isinstance(node, ast.ImportFrom):
            places = [file.absolute().parents[node.level - 1]] if node.level else roots
            for name in ("", *(alias.name for alias in node.names)):
                yield from _module(f"{node.module or ''}.{name}".strip("."), places)


def _module(name: str, roots: Sequence[Path]) -> list[Path]:
    path = name.replace(".", "/")
    files = (root / each for root in roots for each in (f"{path}.py", f"{path}/__init__.py"))
    return next(([file] for file in files if file.is_file()), []) if name else []
