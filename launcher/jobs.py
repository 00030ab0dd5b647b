"""`python -m launcher.jobs FOLDER RANK`. Scripts that wait in a queue rely on this form."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.workers.signals import WARNING_SIGNALS

if TYPE_CHECKING:
    from launcher.experiment.jobs import Job
    from launcher.launch.search import Search
    from launcher.workers.requests import Train


def main() -> int:
    # Before the slow imports, since a warning that finds no handler would kill the job.
    signal.pthread_sigmask(signal.SIG_BLOCK, WARNING_SIGNALS)
    from launcher.clusters.job.hosts import follow
    from launcher.clusters.job.leader import lead
    from launcher.clusters.job_script import RUN_FAILED
    from launcher.errors import InputError, RunError
    from launcher.experiment.jobs import Job

    try:
        job, rank = Job.read(Path(sys.argv[1])), int(sys.argv[2])
        job.folder.mkdir(exist_ok=True)
        return follow(job, rank) if rank else lead(job, _join_search, _settle)
    except (InputError, RunError) as error:
        print(f"launcher: {error}", file=sys.stderr)
        return RUN_FAILED if isinstance(error, InputError) else 1


def _join_search(job: "Job") -> "Search | None":
    from launcher.experiment.search_record import SearchRecord

    experiment = job.array.experiment
    if not (job.array.is_search and (record := SearchRecord.read(experiment))):
        return None
    from launcher.launch.search import continued_search

    search = continued_search(experiment, record)
    search.join(experiment, job.ticket)
    return search


def _settle(request: "Train") -> "Train | None":
    if request.folder.provenance().waiting is None:  # which spares most jobs the import of Hydra
        return request
    from launcher.launch.waiting import settled

    return settled(request)


sys.exit(main())
