"""A digest of the user's code behind a function that prepares data.

It covers the modules that the function and its callers come from, and all the user's modules that
those import, also inside functions. It goes by syntax trees, so paths and comments do not count.
Nor do a task's methods that run after the preparation, or editing a model would redo it.
"""

import ast
import functools
import hashlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from launcher.config.targets import is_users_code
from launcher.tasks.protocol import BaseTask

LATER_METHODS = frozenset(
    """
    init init_state predict layer losses metrics counts decode score evaluate augment collate
    """.split()  # noqa: SIM905
)
# How far the search for the user's objects goes. A task may hold millions of examples.
MAX_DEPTH, MAX_ITEMS = 6, 64

# As first read, since a file that is edited later no longer holds the code that runs here.
_sources: dict[str, tuple[ModuleSpec, bytes]] = {}


def code_digest(build: Callable[..., Any], caller: FrameType | None) -> str | None:
    """The digest of the user's code behind `build`, or None if there is no such code."""
    roots = _Roots()
    roots.add(build)
    # The callers choose the function and its arguments. The launcher's own are where they end.
    while caller and not caller.f_globals.get("__name__", "").startswith("launcher.trainer.data."):
        roots.modules.add(caller.f_globals.get("__name__", ""))
        roots.add(caller.f_locals.get("self"))
        caller = caller.f_back
    used: set[str] = set()
    while True:
        modules = _with_imports(roots, LATER_METHODS - used)
        # A later method counts after all if the remaining code calls it.
        if not (called := (LATER_METHODS - used) & {x for each in modules for x in each.names}):
            break
        used |= called
    if not modules:
        return None
    while isinstance(build, functools.partial):
        build = build.func
    parts = [getattr(build, "__qualname__", ""), *sorted(module.text for module in modules)]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:20]


class _Roots:
    """The modules of all functions and classes that some objects lead to, and their tasks."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.tasks: set[tuple[str, str]] = set()  # each class's module and name
        self._seen: dict[int, object] = {}

    def add(self, start: object) -> None:
        level = [start]
        for _ in range(MAX_DEPTH):
            new = {id(each): each for each in level if id(each) not in self._seen}
            self._seen |= new
            level = [inner for each in new.values() for inner in self._visit(each)]

    def _visit(self, value: Any) -> Iterable[object]:
        """Note where the value comes from, and return what it holds."""
        kind = type(value)
        if issubclass(kind, ModuleType):
            self.modules.add(value.__name__)
            return ()
        for base in (value if issubclass(kind, type) else kind).__mro__:
            self.modules.add(base.__module__)
            if BaseTask in base.__mro__:
                self.tasks.add((base.__module__, base.__name__))
        if kind is FunctionType:
            self.modules.add(value.__globals__.get("__name__", ""))
            held = [value.__defaults__, value.__kwdefaults__, vars(value)]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # it has no value yet
                    held.append(cell.cell_contents)
            return held
        if kind is MethodType:
            return value.__func__, value.__self__
        if issubclass(kind, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if kind in (dict, list, tuple):
            return itertools.islice(value.values() if kind is dict else value, MAX_ITEMS)
        with suppress(TypeError):  # it has no attributes of its own
            return () if issubclass(kind, type) else list(vars(value).values())
        return ()


@dataclass(frozen=True)
class _Module:
    text: str
    imports: list[str]
    names: set[str]  # of the attributes that it uses


def _with_imports(roots: _Roots, left_out: frozenset[str]) -> list[_Module]:
    found: dict[str, _Module | None] = {}
    waiting = list(roots.modules)
    while waiting:
        if (name := waiting.pop()) not in found:
            tasks = {task for module, task in roots.tasks if module == name}
            found[name] = module = _read(name, tasks, left_out)
            waiting += [*(module.imports if module else ()), name.rpartition(".")[0]]
    return [module for module in found.values() if module]


def _read(name: str, tasks: set[str], left_out: frozenset[str]) -> _Module | None:
    spec = _find(name)
    if not (spec and spec.origin and is_users_code(spec.origin)):
        return None
    is_imported = name in sys.modules
    if not (is_imported and name in _sources and _sources[name][0] is spec):
        _sources[name] = spec, Path(spec.origin).read_bytes()
    try:
        tree = ast.parse(source := _sources[name][1])
    except (SyntaxError, ValueError):  # a compiled extension, say
        return _Module(f"{name} {hashlib.sha256(source).hexdigest()}", [], set())
    _prune(tree, tasks, left_out)
    nodes = list(ast.walk(tree))
    imports = [each for node in nodes for each in _imported_by(node, spec.parent or "")]
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return _Module(f"{name} {ast.unparse(tree)}", imports, names)


def _find(name: str) -> ModuleSpec | None:
    """A module's spec, found without importing anything."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name) if name else None
    folders = (spec := _find(parent)) and spec.submodule_search_locations
    # Under its last name, or a namespace package would look for its parent among the imported.
    found = PathFinder.find_spec(name.rpartition(".")[2], list(folders)) if folders else None
    if found:
        found.name = name
    return found


def _prune(tree: ast.Module, tasks: set[str], left_out: frozenset[str]) -> None:
    """Remove these methods of the tasks, and the imports that only they need."""
    before = _variables(tree)
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name in tasks:
            node.body = [x for x in node.body if getattr(x, "name", None) not in left_out]
    unneeded = before - _variables(tree)
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [x for x in node.names if (x.asname or x.name) not in unneeded]
    tree.body = [node for node in tree.body if getattr(node, "names", True)]


def _variables(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _imported_by(node: ast.AST, package: str) -> Iterator[str]:
    """Names that may be those of modules."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with suppress(ImportError):  # a relative import outside a package
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        texts = (x.value for x in node.args[:1] if isinstance(x, ast.Constant))
        yield from (text for text in texts if isinstance(text, str))
