"""Making a forked copy of the app behave as a new start would, and knowing when it cannot."""

import ast
import functools
import os
import re
import stat
import sys
import sysconfig
import time
import warnings
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from launcher.experiment.startup import sitecustomize

# Libraries size their thread pools by these when they load.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# What nearly every user of a library makes it import later, as PyTorch's first optimizer does.
LATE_IMPORTS = {"torch": "torch._dynamo"}
# Done while a module is imported, these give a value that each run should have for itself.
OWN_TO_A_PROCESS = re.compile(
    r"\b(now|utcnow|time|strftime|uuid[14]|getpid|mkdtemp|TemporaryDirectory|atexit\.register)\("
    r"|\b(today|time_ns|urandom|token_hex|generate_id|randint|randrange)\("
    r"|\b(default_rng|RandomState|Random)\(\)"
    r"|\bLAUNCHER_|\bsys\.argv\b(?!\.(append|extend|insert))|\brandom\.(?!seed)|\btorch\.rand"
)
SEEDING = re.compile(r"seed\w*\(")
SETS_A_VARIABLE = re.compile(
    r"^[ \t].*(environ(\[.*\] *=[^=]|\.(setdefault|update))|load_dotenv)", re.M
)
READS_A_VARIABLE = re.compile(r"\b(environ|getenv)\b")
HARMLESS_THREADS = ("jemalloc_bg_thd",)
LAUNCHER = Path(__file__).parents[3]


def is_users_file(file: str) -> bool:
    paths = sysconfig.get_paths()
    libraries = (paths["stdlib"], paths["scripts"], f"{LAUNCHER}/", "<")
    return not file.startswith(libraries) and not re.search("-packages/|/hydra_plugins/", file)


def users_modules() -> dict[str, str]:
    """The file of each loaded module that is the user's own, by its name."""
    return _users_modules(len(sys.modules), next(reversed(sys.modules)))


@functools.lru_cache(1)
def _users_modules(count: int, last: str) -> dict[str, str]:
    """Going through PyTorch's modules takes 10 ms, so it is done only once others are loaded."""
    files = {name: _file_of(module) for name, module in list(sys.modules.items())}
    return {name: file for name, file in files.items() if file and _is_users_source(file)}


def _file_of(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


@functools.cache
def _is_users_source(file: str) -> bool:
    return file.endswith(".py") and is_users_file(file) and Path(file).is_file()


@functools.cache
def source_of(file: str) -> str:
    return Path(file).read_text("utf-8", errors="replace")


@functools.cache
def _code_run_on_import(file: str) -> str:
    """A module's statements outside its functions, as text without comments."""

    def statements(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Call | ast.Subscript):
            yield ast.unparse(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
                yield from statements(default)
        elif not isinstance(node, ast.Lambda):
            for child in ast.iter_child_nodes(node):
                yield from statements(child)

    try:
        text = "\n".join(statements(ast.parse(Path(file).read_bytes())))
    except SyntaxError:  # it has been edited since, which is an obstacle by itself
        return ""
    return re.sub(r"\blambda\b.*", "", text)


def seeds_on_import() -> bool:
    return any(SEEDING.search(_code_run_on_import(file)) for file in users_modules().values())


def obstacle_in_code(started_at: float) -> str | None:
    """Why the user's modules, as they were loaded, cannot serve several runs."""
    is_seeded = seeds_on_import()
    for file in users_modules().values():
        if not Path(file).exists() or started_at < Path(file).stat().st_mtime < time.time():
            return f"{file} has changed since it was imported"
        for found in OWN_TO_A_PROCESS.finditer(_code_run_on_import(file)):
            if not (is_seeded and re.match(r"rand|torch", found[0])):
                return f"{file} uses {found[0].rstrip('()._')} while it is imported"
    return None


def obstacle_in_process(own_descriptors: Collection[int] = ()) -> str | None:
    """What this process holds that a fork would lose or share: threads, devices and open files."""
    if (trial := fork()) == 0:  # libraries that can stand a fork end their threads for it
        os._exit(0)
    os.waitpid(trial, 0)
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            name = (thread / "comm").read_text().strip()
            if int(thread.name) != os.getpid() and name not in HARMLESS_THREADS:
                return "it starts threads, or uses JAX or a GPU, before @hydra.main"
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if int(link.name) > 2 and int(link.name) not in own_descriptors and _is_shared(link):
                return f"it opens {link.readlink()} before @hydra.main"
    return None


def _is_shared(link: Path) -> bool:
    """Whether two processes would disturb each other by way of this descriptor."""
    kind, target = link.stat().st_mode, str(link.readlink())
    if stat.S_ISCHR(kind):
        return not target.startswith(("/dev/null", "/dev/urandom", "/dev/pts", "/dev/tty"))
    return stat.S_ISSOCK(kind) or (stat.S_ISREG(kind) and not target.endswith((".log", ".so")))


def fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings(action="ignore"):  # of threads, which have been looked into
        return os.fork()


def keep_operators_at_exit() -> None:
    """PyTorch would unregister its operators one by one as each run ends, which takes 50 ms."""
    for finalizer, entry in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if getattr(entry.func, "__module__", None) == "torch.library":
            finalizer.atexit = False


def reseed_libraries() -> None:
    """NumPy and PyTorch draw a seed when they load. Unseeded runs would all be the same."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def import_from_snapshot(trees: list[tuple[str, str]] | None) -> None:
    if trees:
        sitecustomize.redirect_imports(trees)


def libraries_loaded(since: int) -> list[str]:
    """The libraries' modules that have come after the first `since` of all modules."""
    files = ((name, _file_of(sys.modules.get(name))) for name in list(sys.modules)[since:])
    return [name for name, file in files if file and "-packages/" in file]


def code_sets_variables() -> bool:
    """Inside a function, and so perhaps for a library that the app imports then."""
    return any(map(_sets_a_variable, users_modules().values()))


@functools.cache
def _sets_a_variable(file: str) -> bool:
    return bool(SETS_A_VARIABLE.search(source_of(file)))


@contextmanager
def noting_readers(readers: set[str]) -> Iterator[None]:
    """Add the modules that are imported meanwhile, and may have read variables as they were."""
    count = len(sys.modules)
    yield
    for name in list(sys.modules)[count:] if len(sys.modules) > count else ():
        if (file := _file_of(sys.modules.get(name))) is None:
            continue
        if _is_users_source(file):
            readers.update([name] if READS_A_VARIABLE.search(source_of(file)) else ())
        elif "." not in name and name not in sys.stdlib_module_names:
            readers.add(name)


def preload(names: Collection[str], takes_new: bool) -> None:
    """Import what runs have imported, so that later ones find it loaded.

    Without `takes_new`, only further modules of the libraries that are loaded.
    """
    loaded = {name.partition(".")[0] for name in sys.modules}
    for name in [*(late for name, late in LATE_IMPORTS.items() if name in loaded), *names]:
        if name not in sys.modules and (takes_new or name.partition(".")[0] in loaded):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                import_module(name)
