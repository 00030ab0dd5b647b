"""`cluster=slurm`: how runs become job arrays, and what those have to wait for."""

from collections.abc import Sequence
from pathlib import Path

from launcher.clusters.protocol import QueueCluster
from launcher.clusters.queued_jobs import look_up_jobs
from launcher.clusters.slurm.scheduler import SlurmScheduler
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.errors import InputError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.jobs import Job


class SlurmCluster(QueueCluster):
    schema = SlurmSettings
    settings: SlurmSettings
    log_prefixes = ("srun:", "slurmstepd")

    def scheduler(self) -> SlurmScheduler:
        return SlurmScheduler(self.settings.name)

    def runs_per_job(self, runs: int) -> int:
        return max(self.settings.points_per_job, self.settings.local_workers)

    def search_jobs(self) -> int:
        return self.settings.search_workers

    def max_array_size(self) -> int:
        return self.settings.max_array_size or super().max_array_size()

    def words_naming_files(self) -> set[str]:
        """The nodes see the project's own folder, so these may lead there."""
        settings = self.settings
        words = {word for line in settings.setup for word in line.split()}
        return {*words, *settings.container, settings.python or ""}

    def awaited_jobs(self) -> Sequence[Job]:
        after, needs_all = self.settings.after, self.settings.after_needs == "all"
        return _unfinished_jobs(after, needs_all) if after else ()

    def array_id(self, job_id: str) -> str:
        return job_id.partition("_")[0]

    def seconds_after_warning(self) -> float:
        return self.settings.seconds_of_warning


def _unfinished_jobs(folder: str, needs_all: bool) -> list[Job]:
    try:
        experiment, runs = Experiment.find(Path(folder))
    except InputError as error:
        raise InputError(f"cluster.after={error}\n  cluster.after=null waits for nothing") from None
    queued = look_up_jobs(experiment)
    refuse(queued.problems)
    is_search = (experiment.path / "search.json").exists()
    good = ("finished", "pruned", *(["failed"] if is_search else []))
    in_slurm = {t: job for t, job in queued.jobs.items() if job.array.settings.kind == "slurm"}
    states = {run: run.status().state for run in runs if not (in_slurm and queued.will_run(run))}
    has_hope = bool(in_slurm) or "finished" in states.values()
    for run, state in states.items():
        is_local = state == "running" or (state == "pending" and experiment.launchers())
        if state not in good and (needs_all or is_local or not has_hope):
            way_out = ", or add cluster.after_needs=any" * (has_hope and not is_local)
            raise InputError(
                f"cluster.after={folder}: its run {run.path.name} is {state}, and no Slurm job "
                f"will finish it; resume that first{way_out}"
            )
    tickets = {run.recorded_status().job for run in runs if queued.will_run(run)}
    return [job for ticket, job in in_slurm.items() if ticket in tickets or job.array.is_search]
