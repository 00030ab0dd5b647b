"""A worker's side of `task=script`: it checks the user's command, and starts it."""

import itertools
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from launcher.apps.script.command import command_to_run, refuse_missing_secrets
from launcher.apps.script.metrics import ScriptMetrics
from launcher.apps.script.settings import ScriptSettings
from launcher.apps.script.supervisor import Supervisor
from launcher.errors import InputError, RunError
from launcher.experiment.mounts import read_shared
from launcher.workers.attempt import Attempt, Ending
from launcher.workers.keeper import LEASE_POLL_SECONDS, Keeper, kill_marked, new_mark
from launcher.workers.requests import Reply, Request, Train

CODE_ENDINGS = (".py", ".sh")
# Holds the mark of the script's processes for as long as there may be any.
MARK_FILE = ".processes"


class ScriptWorker:
    def prepare(self, request: Request) -> Reply:
        assert isinstance(request.config.task, ScriptSettings)
        self._origin, self._settings = request.origin, request.config.task
        self._hosts, cluster = request.spec.resources.hosts, request.config.cluster
        is_in_place = isinstance(request, Train) or cluster.has_local_programs
        program, *words = command = [*map(self._origin.in_command, self._settings.command)]
        if is_in_place:
            refuse_missing_secrets(self._settings)
        # A word with ${ in it is filled in only at the start.
        if is_in_place and "${" not in program and shutil.which(program) is None:
            raise InputError(
                f"task.command: there is no program {program} on PATH, or it is not executable; "
                "name it as you would in a shell"
            )
        main = next((word for word in words if not word.startswith("-")), "")
        is_ours = is_in_place or not Path(main).is_absolute()
        if (
            main.endswith(CODE_ENDINGS)
            and "-c" not in words
            and "${" not in main
            and is_ours
            and not Path(main).is_file()
        ):
            raise InputError(f"task.command: there is no file {main}; check the path")
        named = [word for word in command if word.endswith(CODE_ENDINGS)]
        for module in (b.replace(".", "/") for a, b in itertools.pairwise(words) if a == "-m"):
            named += [f"{module}.py", f"{module}/__main__.py"]
        return Reply(code_files=[str(Path(w).absolute()) for w in filter(os.path.isfile, named)])

    def run(self, attempt: Attempt) -> Ending:
        assert attempt.log is not None
        words = command_to_run(self._settings, attempt.request.folder.path)
        command = [*map(self._origin.in_command, words)]
        log = attempt.log.fileno()
        with (
            closing(ScriptMetrics(attempt.writer, attempt.trackers)) as metrics,
            _sole_keeper(attempt) as keeper,
        ):
            supervisor = Supervisor(attempt, keeper, metrics, self._settings.grace_seconds)
            processes = {
                int(variables["RANK"]): keeper.start(command, {**os.environ, **variables}, log)
                for variables in self._variables(attempt, metrics)
            }
            ending = supervisor.watch(processes)
        for process in processes.values():
            process.wait()
        if ending["state"] == "finished" and metrics.has_diverged:
            return {"state": "failed", "reason": "the last loss that it reported is not finite"}
        return ending

    def machine_fault(self, error: Exception) -> None:
        """A script tells of one by its exit status."""

    def _variables(self, attempt: Attempt, metrics: ScriptMetrics) -> list[dict[str, str]]:
        """For each process to start here: one under MPI, and otherwise one for every host."""
        process_group, folder = attempt.process_group, attempt.request.folder
        (address, port), local_rank = process_group.rendezvous_address(), process_group.local_rank()
        (folder.path / "checkpoints").mkdir(exist_ok=True)
        ranks = (
            [(process_group.rank, local_rank)]
            if process_group.size > 1
            else enumerate(range(self._hosts))
        )
        return [
            {
                "LAUNCHER_RUN_DIR": str(folder.path),
                "LAUNCHER_PLAN_FILE": str(folder.plan_file),
                "LAUNCHER_CHECKPOINT_DIR": str(folder.path / "checkpoints"),
                "LAUNCHER_METRICS_FILE": str(metrics.inbox) if rank == 0 else os.devnull,
                "RANK": str(rank),
                "LOCAL_RANK": str(local),
                "WORLD_SIZE": str(self._hosts),
                "MASTER_ADDR": address,
                "MASTER_PORT": str(port),
                "PYTHONUNBUFFERED": "1",
            }
            for rank, local in ranks
        ]


@contextmanager
def _sole_keeper(attempt: Attempt) -> Iterator[Keeper]:
    """A keeper for this attempt's processes, once none of an earlier attempt's is left."""
    writer, folder = attempt.writer, attempt.request.folder.path
    shared = (_earlier_mark(folder), new_mark(), writer.token_file) if writer else None
    earlier, mark, token = attempt.process_group.broadcast(shared) or (None, 0, Path())
    if earlier:
        if left := kill_marked(earlier):
            raise RunError(
                f"process {left[0]} of the last attempt's script outlives SIGKILL; resume once it "
                "is gone"
            )
        # On other hosts they are frozen by now, and their keepers need a moment to kill them.
        time.sleep(LEASE_POLL_SECONDS * 1.5)
    if writer:
        writer.write(folder / MARK_FILE, json.dumps({str(folder.resolve()): mark}))
    with closing(Keeper(mark, (token, attempt.request.config.cluster.lease_seconds))) as keeper:
        yield keeper
    if writer and not writer.is_lost:
        writer.remove(folder / MARK_FILE)


def _earlier_mark(folder: Path) -> int | None:
    """It is stored under the folder's path, since a copy of a live run does not own its script."""
    try:
        return json.loads(read_shared(folder / MARK_FILE)).get(str(folder.resolve()))
    except (FileNotFoundError, ValueError):
        return None
