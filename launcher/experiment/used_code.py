"""Finding the user's code and config files that a program uses, by reading it.

A program cannot be run to see, so this follows its import statements and the names of files in its
text. It errs towards too many: a package counts whole, and so does a folder of config files.
"""

import functools
import importlib.metadata
import itertools
import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlparse

from launcher.experiment.project_files import (
    CONFIG_NAME,
    is_config,
    is_source,
    project_root,
    read_source,
    source_files,
)
from launcher.experiment.run_inputs import data_named_in
from launcher.experiment.spec import RunInputs

# Not `ast`: a script may be written for a newer Python than the launcher's.
IMPORT = re.compile(r"(?:^|[;:])[ \t]*(?:from +([\w.]+) +import\b|import +([\w., ]+))", re.M)
RELATIVE_IMPORT = re.compile(r"^[ \t]*from +(\.+) *import +\(?([\w, \t]+)", re.M)
DYNAMIC_IMPORT = re.compile(r"\b(import_module|__import__|spec_from_file_location|runpy)\b")
DOTTED_NAME = re.compile(r"(?<![\w./])[A-Za-z_]\w*(?:\.\w+)+|(?<=-m )\w+")
QUOTED = re.compile(r"""["']([\w./@+ -]{1,200})["'{]""")
WORD = re.compile(r"[\w./@+-]{1,200}")
SAVING = re.compile(r"write_text|\b(dump|save)\w*\(")
OPENED_TO_WRITE = re.compile(r"""["'][^"']*["']\)*(, *|\.open\()(mode *= *)?["'][wax][bt+]?["']""")
REDIRECTION = re.compile(r">+ +\S+")
OPTIONAL_DEFAULT = re.compile(r"^ *- +optional +([\w/]+)(?:@\S*)?: *([\w/-]+)", re.M)
SHELL_VARIABLE = re.compile(r"\$\w+")
# A Python that is started so does not get the PYTHONPATH that leads it to a local snapshot.
DROPS_PYTHON_PATH = re.compile(
    r"^[^#\n]*(\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|(unset|-u) PYTHONPATH|\benv -i\b"
    r"|python[\d.]*( -\w+)* -[a-zA-Z]*[IES]\b)",
    re.M,
)
MAX_NAME_LENGTH = 200
LAUNCHER = Path(__file__).parents[1]


def python_path() -> list[Path]:
    """The folders of PYTHONPATH and of editable installs."""
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [Path(os.path.normpath(Path.cwd() / each)) for each in listed]
    own = (each for each in folders if each.name not in ("site-packages", "dist-packages"))
    return list(dict.fromkeys([*own, *_editable_installs()]))


@functools.cache
def _editable_installs() -> list[Path]:
    folders = []
    for distribution in importlib.metadata.distributions():
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable"):
            project = Path(unquote(urlparse(source["url"]).path))
            folders += [project / "src", project]
    return folders


class UsedCode:
    """The files that some entry points lead to, for a program that starts in `working_dir`."""

    def __init__(self, working_dir: Path) -> None:
        self.files: set[Path] = set()
        self.data: set[Path] = set()  # that config files and shell scripts name
        self.optional: set[Path] = set()  # the config files that Hydra would read if they existed
        self.composed: set[Path] = set()  # the config files whose content is in a frozen config
        self._config_dirs: set[str] = set()
        self._from_working_dir: set[Path] = set()
        self._from_own_folder: set[Path] = set()
        self._here = working_dir
        self._roots = [working_dir, working_dir / "src", *python_path()]
        self._resolved: set[tuple[str, Path]] = set()
        self._is_dynamic = False
        self._drops_python_path = False
        self._commands: set[tuple[str, ...]] = set()

    @property
    def read_in_place(self) -> set[Path]:
        """The files that a local program opens past a snapshot, as by a relative path."""
        if self._drops_python_path:
            return (self.files - self.composed) | self.data
        return (self._from_working_dir - self._from_own_folder - self.composed) | self.data

    def add_modules(self, files: Iterable[Path]) -> None:
        """Add a task's modules, and those that they may import later."""
        self._follow(files)

    def add_inputs(self, inputs: RunInputs) -> None:
        for folder in set(inputs.config_dirs) - self._config_dirs:
            self._config_dirs.add(folder)
            # The frozen config says which code and data these lead to, so they are not followed.
            self.composed.update(x for x in source_files(Path(folder)) if x.suffix == ".yaml")
            self.files |= self.composed
        self.add_command(inputs.code, inputs.words, inputs.command)

    def add_command(
        self, files: Iterable[Path], words: Collection[str], command: Sequence[str] = ()
    ) -> None:
        """Add the files that a script's command names, and the modules that its words name."""
        if command and tuple(command) not in self._commands:
            self._commands.add(tuple(command))
            self._add_inline_code(command)
        self._follow(files)
        dotted = (word for word in words if re.fullmatch(r"\w+(\.\w+)*(:\w+)?", word))
        names = (word.partition(":")[0] for word in dotted)
        self._follow(file for name in names for file in self._modules(name, self._here))
        if self._is_dynamic:
            self._follow(file for file in self._project if file.suffix == ".py")

    def _add_inline_code(self, command: Sequence[str]) -> None:
        """Follow the text after a `-c`, and an installed entry point, which is itself no input."""
        self._drops_python_path |= bool(DROPS_PYTHON_PATH.search(" ".join(command)))
        as_shell, as_python = self._here / "command.sh", self._here / "command.py"
        for flag, word in itertools.pairwise(command):
            if word.startswith("PYTHONPATH="):
                self._add_import_roots(as_shell, WORD.findall(word))
            if re.fullmatch(r"-[a-z]*c", flag):
                self._follow(self._files_in_text(as_shell, word))
                self._follow(self._files_in_text(as_python, word))
        program = shutil.which(command[0])
        if program and re.match(r"#!.*python", text := read_source(Path(program))):
            self._follow(self._imported_files(as_python, text))

    @functools.cached_property
    def _project(self) -> list[Path]:
        return list(source_files(project_root(self._here), [LAUNCHER]))

    def _follow(self, files: Iterable[Path]) -> None:
        unread = list(files)
        while unread:
            if (file := unread.pop()) not in self.files and LAUNCHER not in file.parents:
                self.files.add(file)
                unread += self._files_in_text(file, read_source(file))

    def _files_in_text(self, file: Path, text: str) -> list[Path]:
        if file.suffix != ".py" and not is_config(file):
            self._drops_python_path |= bool(DROPS_PYTHON_PATH.search(text))
        for group, option in OPTIONAL_DEFAULT.findall(text) if is_config(file) else ():
            self.optional.add(file.parent / group.lstrip("/") / f"{option}.yaml")
        if file.suffix != ".py" and self._commands:
            self.data.update(data_named_in(REDIRECTION.sub("", text), self._here))
        return [*self._named_files(file, text), *self._imported_files(file, text)]

    def _imported_files(self, file: Path, text: str) -> Iterator[Path]:
        if file.suffix != ".py":  # as in `_target_: models.Net` or `python -m train`
            for name in set(DOTTED_NAME.findall(REDIRECTION.sub("", text))):
                yield from self._modules(name, file.parent)
            return
        self._is_dynamic |= bool(DYNAMIC_IMPORT.search(text))
        names = [
            name.split()[0]
            for package, modules in IMPORT.findall(text)
            for name in (package or modules).split(",")
            if name.strip()
        ]
        for dots, modules in RELATIVE_IMPORT.findall(text):
            names += [dots + name for name in re.findall(r"\w+", modules)]
        for name in names:
            if dots := len(name) - len(name.lstrip(".")):
                folder = Path(os.path.normpath(file.joinpath(*[".."] * dots)))
                yield from _module_files(folder, name[dots:].split("."))
            else:
                yield from self._modules(name, file.parent)

    def _modules(self, name: str, beside: Path) -> list[Path]:
        if (name, beside) in self._resolved or name.partition(".")[0] == LAUNCHER.name:
            return []
        self._resolved.add((name, beside))
        roots = [beside, *self._roots]
        if name.partition(".")[0] in sys.stdlib_module_names:
            roots = roots[:2]
        return next(filter(None, (_module_files(root, name.split(".")) for root in roots)), [])

    def _named_files(self, file: Path, text: str) -> Iterator[Path]:
        for line in text.splitlines():
            if line.lstrip().startswith("#"):
                continue
            if file.suffix == ".py":
                words = QUOTED.findall(OPENED_TO_WRITE.sub("", line))
            else:
                bare = SHELL_VARIABLE.sub("", REDIRECTION.sub("", line))
                words = [word.lstrip("/") for word in WORD.findall(bare)]
            if "sys.path" in line or "PYTHONPATH" in line:
                self._add_import_roots(file, words)
            if not SAVING.search(line):
                for word in dict.fromkeys([*words, "/".join(words)] if words else ()):
                    yield from self._files_named_by(word, file, line)

    def _add_import_roots(self, file: Path, words: Collection[str]) -> None:
        places = [self._here, *file.parents[:3]]
        for place in places:
            found = (Path(os.path.normpath(place / word)) for word in ["", *words])
            self._roots += [each for each in found if each not in self._roots and each.is_dir()]

    def _files_named_by(self, word: str, file: Path, line: str) -> Iterator[Path]:
        # Hydra takes its config_path, which names a folder, from the program's own.
        is_for_hydra = "config_path" in line and not is_source(Path(word))
        may_be_folder = file.suffix == ".py" and (is_for_hydra or bool(CONFIG_NAME.search(word)))
        if len(word) > MAX_NAME_LENGTH or not (may_be_folder or is_source(Path(word))):
            return
        # A shell script or a config file is opened where it is, and so is what lies beside it.
        is_opened_in_place = file.suffix != ".py" and file not in self._from_own_folder
        for place in dict.fromkeys([file.parent, self._here]):
            path = Path(os.path.normpath(place / word))
            if may_be_folder and path.is_dir():
                found = list(filter(is_config, source_files(path)))
            else:
                found = [path] if path.is_file() and is_source(path) else []
            yield from found
            if is_for_hydra or "__file__" in line:
                self._from_own_folder.update(found)
            elif place == self._here or is_opened_in_place:
                self._from_working_dir.update(each for each in found if each.suffix != ".py")


def _module_files(folder: Path, names: list[str]) -> list[Path]:
    """The source files of a dotted name under a folder of the import path."""
    if not (names and 0 < len(os.fsencode(names[0])) <= MAX_NAME_LENGTH):
        return []
    package = folder / names[0]
    if (package / "__init__.py").is_file():
        # A copy would lack the compiled parts, and hide the original that has them.
        is_compiled = any(package.rglob("*.so"))
        return [] if is_compiled else [file for file in package.rglob("*.py") if file.is_file()]
    if (module := folder / f"{names[0]}.py").is_file():
        return [module]
    if not package.is_dir():
        return []
    return _module_files(package, names[1:]) if names[1:] else list(package.glob("*.py"))
