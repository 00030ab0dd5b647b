"""A worker's side of a Hydra app: it has each run forked from the app, or starts the app anew."""

import json
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.apps.hydra_app.app import HydraAppSpec
from launcher.apps.hydra_app.client import AppServer, command_in, fork_run, has_rank_starter
from launcher.apps.hydra_app.inside.messages import (
    MARKER,
    OUTPUT_FOLDER,
    RETURNED_FILE,
    RUN_VARIABLE,
    Fork,
    Refusal,
)
from launcher.apps.program.ranks import Environment
from launcher.apps.program.supervisor import Process
from launcher.apps.program.worker import ProgramWorker
from launcher.config.goals import OBJECTIVE
from launcher.config.secrets import as_from_variables, missing_secrets
from launcher.errors import InputError, refuse
from launcher.experiment.checkpoint_files import checkpoint_times
from launcher.experiment.mounts import read_shared
from launcher.experiment.run import RunFolder
from launcher.workers.attempt import Attempt, Ending
from launcher.workers.keeper import Keeper
from launcher.workers.requests import Reply, Request, Train

logger = logging.getLogger(__name__)

# In an output folder outside the run's: which run has used it last.
LAST_RUN_FILE = ".launcher-run"


class HydraAppWorker(ProgramWorker):
    def __init__(self) -> None:
        super().__init__()
        self._server: AppServer | None = None
        self._refusal: Refusal | None = None

    def prepare(self, request: Request) -> Reply:
        """The app has checked each point already."""
        assert isinstance(request.spec, HydraAppSpec)
        self._spec = request.spec
        if isinstance(request, Train):
            refuse(missing_secrets({"task": request.config.to_values()["task"]}))
        return Reply()

    def run(self, attempt: Attempt) -> Ending:
        run, elsewhere = attempt.request.folder.path, self._spec.task.launch.output_dir
        if attempt.writer:
            (run / RETURNED_FILE).unlink(missing_ok=True)
            if elsewhere:
                _link_output_folder(run, Path(elsewhere))
        return super().run(attempt)

    def left_out_variables(self, request: Request) -> Collection[str]:
        """A lone process is started as the user would start it, with no rank."""
        left_out, spec = super().left_out_variables(request), self._spec
        if spec.resources.processes_per_host is None and (left_out or spec.world_size == 1):
            return (*left_out, "RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_PROCID")
        return left_out

    def start(self, attempt: Attempt, keeper: Keeper, environment: Environment) -> Process:
        assert attempt.log is not None
        origin, log = attempt.request.origin, attempt.log.fileno()
        overrides = [*map(as_from_variables, self._spec.task.launch.overrides)]
        environment = environment | {RUN_VARIABLE: str(attempt.request.folder.path)}
        # Libraries read their rank as they are imported.
        if self._spec.world_size == 1 and not has_rank_starter(origin.app_command):
            trees = origin.snapshot.trees if origin.snapshot and origin.snapshot.is_local else None
            cores = os.sched_getaffinity(0)
            request = Fork(overrides, environment, keeper.mark, keeper.process_group, cores, trees)
            if not isinstance(forked := self._fork(attempt, request, log), Refusal):
                return forked
            logger.info("the app is started anew for this run: %s", forked.reason)
        return keeper.start([*command_in(origin), *overrides, MARKER], environment, log)

    def final_metrics(self, attempt: Attempt) -> dict[str, float]:
        with suppress(OSError, ValueError):  # it has left through sys.exit
            returned = json.loads(read_shared(attempt.request.folder.path / RETURNED_FILE))
            return {name: x for name, x in _metrics_in(returned, "") if name != "step"}
        return {}

    def _fork(self, attempt: Attempt, request: Fork, log: int) -> Process | Refusal:
        """From the app that has planned the run, or else from one of this worker's own."""
        if self._refusal:
            return self._refusal
        address = self._server.address if self._server else self._spec.context.app_server
        forked = fork_run(address, request, log) if address else Refusal("", is_final=False)
        if isinstance(forked, Refusal) and not forked.is_final:
            self._close_server()
            try:
                self._server = AppServer.start(attempt.request.origin)
            except InputError:
                return Refusal("it did not reach @hydra.main", is_final=False)  # its log says why
            forked = fork_run(self._server.address, request, log)
        if isinstance(forked, Refusal):
            self._refusal = forked
            self._close_server()
        return forked

    def _close_server(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()


def _link_output_folder(run: Path, folder: Path) -> None:
    """Let the app write where it has asked to, unless the run could meet another's checkpoints."""
    link, record = run / OUTPUT_FOLDER, folder / LAST_RUN_FILE
    last = RunFolder(Path(record.read_text("utf-8"))) if record.exists() else None
    is_taken = folder.is_symlink() or checkpoint_times(folder) or (last and last.owner())
    if link.is_symlink() and not (last and last.path.parts[-3:] == run.parts[-3:]):
        link.unlink()
    elif not (is_taken or os.path.lexists(link)):
        folder.mkdir(parents=True, exist_ok=True)
        record.write_text(str(run), "utf-8")
        link.symlink_to(folder)


def _metrics_in(returned: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(returned, float):
        yield name or OBJECTIVE, returned
    elif isinstance(returned, dict):
        for key, item in returned.items():
            yield from _metrics_in(item, f"{name}/{key}" if name else key)
    elif isinstance(returned, list):
        for index, item in enumerate(returned):
            is_number = isinstance(item, float)
            yield from _metrics_in(item, f"{name or OBJECTIVE}_{index}" if is_number else name)
