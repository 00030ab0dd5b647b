"""A worker's side of a run that is the user's own program: it starts the ranks, and watches."""

import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from launcher.apps.program.metrics import ProgramMetrics
from launcher.apps.program.ranks import LIGHTNING_WAITS_AT, Environment, rank_environments
from launcher.apps.program.spec import ProgramSettings
from launcher.apps.program.supervisor import Process, Supervisor
from launcher.errors import RunError
from launcher.experiment.checkpoint_files import last_checkpoint
from launcher.experiment.mounts import read_shared
from launcher.experiment.project_files import read_source
from launcher.experiment.used_code import UsedCode
from launcher.workers.attempt import Attempt, Ending
from launcher.workers.keeper import LEASE_POLL_SECONDS, Keeper, kill_marked, new_mark
from launcher.workers.requests import Request

# Holds the mark of the program's processes for as long as there may be any.
MARK_FILE = ".processes"
USES_LIGHTNING = re.compile(r"(\bimport|\bfrom|_target_:) +(pytorch_)?lightning(_fabric)?\b")
NEEDS_LOCAL_RANK = re.compile(r"""environ\[["']LOCAL_RANK["']\](?! *=[^=])""")


class ProgramWorker(ABC):
    def __init__(self) -> None:
        self._code: dict[object, str] = {}

    @abstractmethod
    def start(self, attempt: Attempt, keeper: Keeper, environment: Environment) -> Process:
        """Start one rank."""

    def final_metrics(self, attempt: Attempt) -> dict[str, float]:
        """What a program that has finished has reported by other means than files of metrics."""
        return {}

    def left_out_variables(self, request: Request) -> Collection[str]:
        """The variables about ranks that would mislead this program."""
        code = self.code_of(request)
        starts_ranks = request.spec.resources.processes_per_host is None
        if not (starts_ranks and USES_LIGHTNING.search(code)) or NEEDS_LOCAL_RANK.search(code):
            return ()
        return LIGHTNING_WAITS_AT

    def code_of(self, request: Request) -> str:
        """The text of all the user's files that the program is known to use."""
        if (key := (request.spec.check_key, request.origin)) not in self._code:
            here = request.origin.start_dir
            inputs, used = request.spec.inputs(here), UsedCode(Path(here))
            used.add_inputs(inputs)
            self._code[key] = "\n".join([*inputs.command, *map(read_source, used.files)])
        return self._code[key]

    def run(self, attempt: Attempt) -> Ending:
        request, process_group = attempt.request, attempt.process_group
        assert isinstance(request.config.task, ProgramSettings)
        reads_logs = "LAUNCHER_METRICS_FILE" not in self.code_of(request)
        with (
            closing(ProgramMetrics(attempt.writer, attempt.trackers, reads_logs)) as metrics,
            _sole_keeper(attempt) as keeper,
        ):
            supervisor = Supervisor(attempt, keeper, metrics, request.config.task.grace_seconds)
            processes = {
                rank: self.start(attempt, keeper, environment)
                for rank, environment in self._environments(attempt, metrics).items()
            }
            others = [process.pid for rank, process in processes.items() if rank]
            metrics.pass_over([pid for each in process_group.all_gather(others) for pid in each])
            ending = supervisor.watch(processes)
            if ending["state"] == "finished":
                metrics.final_values = self.final_metrics(attempt)
        for process in processes.values():
            process.wait()
        if ending["state"] == "finished" and metrics.has_diverged:
            return {"state": "failed", "reason": "the last loss that it reported is not finite"}
        return ending

    def machine_fault(self, error: Exception) -> str | None:
        """A program tells of one by its exit status."""
        return None

    def _environments(self, attempt: Attempt, metrics: ProgramMetrics) -> dict[int, Environment]:
        request, folder = attempt.request, attempt.request.folder
        (folder.path / "checkpoints").mkdir(exist_ok=True)
        # The leader looks for all, or a rank that starts late could see a newer checkpoint.
        own = attempt.writer and (attempt.writer.status.attempts, last_checkpoint(folder.path))
        attempts, checkpoint = attempt.process_group.broadcast(own) or (0, None)
        variables = {
            "LAUNCHER_RUN_DIR": str(folder.path),
            "LAUNCHER_PLAN_FILE": str(folder.plan_file),
            "LAUNCHER_CHECKPOINT_DIR": str(folder.path / "checkpoints"),
            "LAUNCHER_ATTEMPT": str(attempts),
            "PYTHONUNBUFFERED": "1",
        }
        variables |= {"LAUNCHER_LAST_CHECKPOINT": str(checkpoint)} if checkpoint else {}
        left_out = ["LAUNCHER_LAST_CHECKPOINT", *self.left_out_variables(request)]
        ranks = rank_environments(request.spec.resources, attempt.process_group, left_out)
        return {
            rank: environment
            | variables
            | {"LAUNCHER_METRICS_FILE": os.devnull if rank else str(metrics.inbox)}
            for rank, environment in ranks.items()
        }


@contextmanager
def _sole_keeper(attempt: Attempt) -> Iterator[Keeper]:
    """A keeper for this attempt's processes, once none of an earlier attempt's is left."""
    writer, folder = attempt.writer, attempt.request.folder.path
    shared = (_earlier_mark(folder), new_mark(), writer.token_file) if writer else None
    earlier, mark, token = attempt.process_group.broadcast(shared) or (None, 0, Path())
    if earlier:
        if left := kill_marked(earlier):
            raise RunError(
                f"process {left[0]} of the last attempt outlives SIGKILL; resume once it is gone"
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
    """It is stored under the folder's path, since a copy of a live run does not own its program."""
    try:
        return json.loads(read_shared(folder / MARK_FILE)).get(str(folder.resolve()))
    except (FileNotFoundError, ValueError):
        return None
