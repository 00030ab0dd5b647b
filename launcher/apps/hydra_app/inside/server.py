"""An app that waits at `@hydra.main`: it composes points for the launcher, and forks their runs.

So each run has a process of its own, and a sweep still pays only once for the app's imports.
"""

import atexit
import gc
import os
import random
import re
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from launcher.apps.hydra_app.inside import forking
from launcher.apps.hydra_app.inside.composing import PointComposer, sweeper_of
from launcher.apps.hydra_app.inside.freezing import Freezer
from launcher.apps.hydra_app.inside.messages import (
    MARKER,
    Compose,
    Composed,
    Fork,
    ListOptions,
    ReadSweeper,
    Refusal,
    own_connection,
)
from launcher.apps.hydra_app.inside.resolvers import ResolverWatch
from launcher.apps.hydra_app.inside.targets import target_doubts
from launcher.errors import InputError
from launcher.workers.keeper import set_mark
from launcher.workers.signals import PAUSE_SIGNAL, STOP_SIGNALS, WARNING_SIGNALS

POLL_SECONDS = 0.01
# A scheduler sends these to every process of a job, and the runs have yet to be waited for.
IGNORED_SIGNALS = (*STOP_SIGNALS, *WARNING_SIGNALS, PAUSE_SIGNAL)
READS_JOB_NUMBER = re.compile(r"""\bjob(\.|\[["']|\.get\(["'])(num|id)\b""")
READS_CHOICES = re.compile(r"""\bruntime(["'][])])?(\.|\[["']|\.get\(["'])choices\b""")


class Server:
    """Serves its owner, who connects first, and the owner's workers. It ends with its owner.

    A copy of the plugin's process has lost its threads, so it is told of any `obstacle` that those
    were. An app that `cannot_restart`, such as a function in a notebook, is forked regardless.
    """

    def __init__(
        self,
        composer: PointComposer,
        listener: socket.socket,
        obstacle: str | None = None,
        cannot_restart: bool = False,
    ) -> None:
        self._composer, self._listener = composer, listener
        self._obstacle, self._cannot_restart = obstacle, cannot_restart
        self._watch = ResolverWatch()
        self._clients: list[Connection] = []
        self._runs: dict[int, tuple[Connection, Any]] = {}  # by pid, with the file of its imports
        self._to_preload: list[str] = []
        self._early_readers: set[str] = set()  # modules that a new start would import only later
        texts = map(forking.source_of, forking.users_modules().values())
        self._reads_choices = any(map(READS_CHOICES.search, texts))
        self._checked_modules = 0  # how many were loaded when obstacles were last looked for
        self._search_path: list[str] = []
        self._reads_job_number: tuple[int, bool] = 0, False
        self._about_files: dict[tuple[str, ...], tuple[dict[str, str], list[str], Any]] = {}

    def serve(self) -> list[str]:
        """Returns only in a forked process, with the overrides of the run that it is to be."""
        self._handlers = {x: signal.signal(x, signal.SIG_IGN) for x in IGNORED_SIGNALS}
        self._gc_threshold = gc.get_threshold()
        gc.set_threshold(50_000)
        owner = self._accept()
        while owner is None:
            owner = self._accept()
        self._started_at, self._started_with = owner.recv()
        while owner in self._clients:
            for ready in wait(
                [self._listener, *self._clients], POLL_SECONDS if self._runs else None
            ):
                if not isinstance(ready, Connection):
                    self._accept()
                elif (overrides := self._answer(ready)) is not None:
                    return overrides
            self._reap()
        os._exit(0)

    def _accept(self) -> Connection | None:
        with suppress(OSError), self._listener.accept()[0] as link:
            self._clients.append(own_connection(link))
            return self._clients[-1]
        return None

    def _answer(self, client: Connection) -> list[str] | None:
        try:
            request = client.recv()
            if not isinstance(request, Fork):
                client.send(self._look_up(request))
                return None
            refusal = self._refusal(request)  # first, or it would count the log as an open file
            log = recv_handle(client)
            started = refusal or self._fork(request, client, log)
            os.close(log)
            if started == 0:
                return request.overrides
            client.send(started)
        except (EOFError, OSError):
            self._clients.remove(client)
            client.close()
        return None

    def _look_up(self, request: object) -> Any:
        try:
            match request:
                case Compose():
                    return self._compose(request)
                case ReadSweeper(overrides):
                    self._search_path = overrides
                    return self._composer.sweeper(overrides)
                case ListOptions(group):
                    return self._composer.options(group, self._search_path)
        except InputError as error:
            return InputError(*error.problems)
        except Exception:
            return InputError(f"the app's config cannot be composed:\n{traceback.format_exc()}")

    def _compose(self, request: Compose) -> Composed:
        os.environ.update(request.secrets)
        config, composed = self._composer.compose(request.overrides), Composed()
        Freezer(self._watch, request, composed).freeze(config)
        with forking.noting_readers(self._early_readers):
            composed.doubts += target_doubts(composed.config, request.unchecked)
        if (files := self._composer.file_lines(request.overrides)) not in self._about_files:
            self._about_files[files] = self._about(config)
        composed.choices, composed.config_dirs, composed.sweeper = self._about_files[files]
        if self._reads_choices:  # two options may differ only in their names
            composed.config.setdefault("hydra", {})["runtime"] = {"choices": composed.choices}
        if self._reads_job_number[0] != len(sys.modules):
            texts = map(forking.source_of, forking.users_modules().values())
            self._reads_job_number = len(sys.modules), any(map(READS_JOB_NUMBER.search, texts))
        composed.reads_job_number |= self._reads_job_number[1]
        return composed

    def _about(self, config: DictConfig) -> tuple[dict[str, str], list[str], Any]:
        runtime = config.hydra.runtime
        choices = {k: str(x) for k, x in runtime.choices.items() if not k.startswith("hydra/")}
        folders = (_folder_of(source.schema, source.path) for source in runtime.config_sources)
        return choices, [x for x in folders if x and forking.is_users_file(x)], sweeper_of(config)

    def _refusal(self, request: Fork) -> Refusal | None:
        sets_variables = forking.code_sets_variables()
        with suppress(InputError):  # later runs also find it merged; this one will say why not
            sets_variables |= bool(self._composer.compose(request.overrides).hydra.job.env_set)
        with forking.noting_readers(set() if sets_variables else self._early_readers):
            forking.preload(self._to_preload, takes_new=not sets_variables)
        self._to_preload = []
        if self._cannot_restart:
            return None
        if self._obstacle is None and self._checked_modules != len(sys.modules):
            self._obstacle = forking.obstacle_in_process({x.fileno() for x in self._open_files()})
            self._checked_modules = len(sys.modules)
        if reason := self._obstacle or forking.obstacle_in_code(self._started_at):
            return Refusal(reason, is_final=True)
        if sets_variables and self._early_readers:
            reason = f"it sets variables, and {min(self._early_readers)} is imported already"
            return Refusal(reason, is_final=False)
        for name in forking.THREAD_VARIABLES:
            if request.environment.get(name) != self._started_with.get(name):
                return Refusal(f"its libraries were loaded with another {name}", is_final=False)
        return None

    def _fork(self, request: Fork, client: Connection, log: int) -> int:
        imports, is_seeded = tempfile.TemporaryFile("w+"), forking.seeds_on_import()  # noqa: SIM115
        generator = random.getstate()
        forking.keep_operators_at_exit()
        gc.freeze()  # or the run's collector would touch, and so copy, every page
        if pid := forking.fork():
            self._runs[pid] = client, imports
            return pid
        self._become_a_run(request, log)
        if is_seeded:
            random.setstate(generator)  # Python seeds it anew at a fork
        else:
            forking.reseed_libraries()
        atexit.register(_list_libraries, imports, os.getpid(), len(sys.modules))
        return 0

    def _become_a_run(self, request: Fork, log: int) -> None:
        set_mark(request.mark)
        with suppress(OSError):  # a wrapper may have moved the app to another session
            os.setpgid(0, request.process_group)
        os.sched_setaffinity(0, request.cores)
        for each in self._open_files():
            each.close()
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        _change_environment(self._started_with, request.environment)
        for number, handler in self._handlers.items():
            is_warning = number in WARNING_SIGNALS and handler == signal.SIG_DFL
            signal.signal(number, signal.SIG_IGN if is_warning else handler or signal.SIG_DFL)
        gc.set_threshold(*self._gc_threshold)
        forking.import_from_snapshot(request.trees)
        if MARKER in sys.argv:  # Lightning starts its other ranks with the same arguments
            place = sys.argv.index(MARKER)
            sys.argv[place:place] = request.overrides

    def _open_files(self) -> list[Any]:
        return [self._listener, *self._clients, *(file for _, file in self._runs.values())]

    def _reap(self) -> None:
        for pid in list(self._runs):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                client, imports = self._runs.pop(pid)
                with suppress(OSError):
                    client.send(os.waitstatus_to_exitcode(status))
                with imports:
                    imports.seek(0)
                    self._to_preload += imports.read().split()


def _list_libraries(file: Any, pid: int, since: int) -> None:
    if pid == os.getpid():  # and no process that the run has forked in its turn
        with file:
            file.write("\n".join(forking.libraries_loaded(since)))


def _change_environment(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    """Apply the difference, and so keep what a wrapper or the app itself has set."""
    for name in before.keys() - after.keys():
        os.environ.pop(name, None)
    os.environ.update({name: x for name, x in after.items() if before.get(name) != x})


def _folder_of(scheme: str, path: str) -> str | None:
    """Where one of Hydra's config sources is. It has imported those that are packages."""
    if scheme == "file":
        return str(Path(path).absolute())
    package = sys.modules.get(path.replace("/", ".")) if scheme == "pkg" else None
    return next(iter(getattr(package, "__path__", ())), None)
