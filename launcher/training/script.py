"""A worker's side of `task=script`: it starts the user's program, watches it, and stops it."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from launcher.clusters.requests import Reply, Request, Train
from launcher.config.cluster import Queue, Slurm
from launcher.config.task import ScriptSettings
from launcher.errors import InputError, describe_exit
from launcher.experiment.files import Tail
from launcher.plan.run_plan import RunPlan
from launcher.plan.script import script_command
from launcher.training.attempt import Attempt, Ending
from launcher.training.script_metrics import ScriptMetrics

POLL_SECONDS = 0.1
CODE_ENDINGS = (".py", ".sh")

# Leads the program's process group, and kills it when its pipe from this worker closes. So
# nothing that the program started outlives the worker, however that ends.
GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]


class ScriptWork:
    def __init__(self, request: Request) -> None:
        self._origin, cluster = request.origin, request.config.cluster
        # Before a job, only Slurm with nothing set up promises the programs that are here.
        is_like_here = isinstance(cluster, Slurm) and not (cluster.setup or cluster.container)
        self._is_in_place = (
            isinstance(request, Train) or is_like_here or not isinstance(cluster, Queue)
        )

    def load(self, plan: RunPlan, rebuild_cache: bool) -> Reply:
        assert isinstance(plan.config.task, ScriptSettings)
        self._settings, self._hosts = plan.config.task, plan.layout.machine.hosts
        program, *words = command = [*map(self._origin.in_command, self._settings.command)]
        if self._is_in_place and shutil.which(program) is None:
            raise InputError(
                f"task.command: there is no program {program} on PATH, or it is not executable; "
                "name it as you would in a shell"
            )
        main = next((word for word in words if not word.startswith("-")), "")
        is_ours = self._is_in_place or not Path(main).is_absolute()
        if (
            main.endswith(CODE_ENDINGS)
            and "-c" not in words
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
        log, writer = attempt.log, attempt.writer
        log_file = attempt.request.folder.log_file
        echo = Tail(log_file, log_file.stat().st_size) if writer else None
        with ExitStack() as stack:
            metrics = ScriptMetrics(writer, attempt.request.config.log)
            stack.enter_context(closing(metrics))
            group = stack.enter_context(_guarded_group())
            processes = {
                int(variables["RANK"]): subprocess.Popen(
                    [*map(self._origin.in_command, script_command(self._settings))],
                    env={**os.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=group,
                )
                for variables in self._variables(attempt, metrics)
            }
            ending = self._watch(attempt, processes, metrics, echo)
        for process in processes.values():
            process.wait()
        if ending["state"] == "finished" and metrics.has_diverged:
            return {"state": "failed", "reason": "the last loss that it reported is not finite"}
        return ending

    def _variables(self, attempt: Attempt, metrics: ScriptMetrics) -> list[dict[str, str]]:
        """For each process to start here: one under MPI, and otherwise one for every host."""
        peers, folder = attempt.peers, attempt.request.folder
        (address, port), local_rank = peers.meeting_point(), peers.local_rank()
        (folder.path / "checkpoints").mkdir(exist_ok=True)
        ranks = [(peers.rank, local_rank)] if peers.size > 1 else enumerate(range(self._hosts))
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

    def _watch(
        self,
        attempt: Attempt,
        processes: dict[int, subprocess.Popen[bytes]],
        metrics: ScriptMetrics,
        echo: Tail | None,
    ) -> Ending:
        deadline = None
        while True:
            own = {rank: process.poll() for rank, process in processes.items()}
            codes = {rank: c for each in attempt.peers.all_gather(own) for rank, c in each.items()}
            has_ended = None not in codes.values()
            # A program that has never reported gives no way to tell working from hanging.
            if metrics.read() or not metrics.has_reported:
                attempt.note_progress()
            if echo and not attempt.request.is_quiet:
                sys.stdout.buffer.write(echo.new_bytes())
                sys.stdout.buffer.flush()

            if deadline is not None:
                if has_ended or attempt.peers.any(time.monotonic() > deadline):
                    return {"state": "cancelled"}
            # A scheduler signals the program too, which may have saved and left with status 0.
            elif set(codes.values()) == {0} and not attempt.peers.any(attempt.is_signalled):
                return {"state": "finished"}
            elif attempt.is_asked_to_stop():
                for process in processes.values():
                    process.terminate()
                deadline = time.monotonic() + self._settings.grace_seconds
            elif failed := [(rank, code) for rank, code in codes.items() if code]:
                subject = f"rank {failed[0][0]} of the script" if self._hosts > 1 else "the script"
                return {"state": "failed", "reason": describe_exit(subject, failed[0][1])}
            time.sleep(POLL_SECONDS)


@contextmanager
def _guarded_group() -> Iterator[int]:
    with subprocess.Popen(GUARD, stdin=subprocess.PIPE, process_group=0) as guard:
        yield guard.pid
