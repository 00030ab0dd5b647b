"""What launching and resuming share: check in a worker, freeze, train, sum up."""

from collections.abc import Callable, Sequence

from launcher.cli.summary import print_summary
from launcher.cli.workers import start_worker
from launcher.clusters import local
from launcher.clusters.requests import Check, Train
from launcher.clusters.worker_process import WorkerDied
from launcher.config.inputs import input_files
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.folder import writing_to
from launcher.experiment.origin import Fingerprints, Origin, Provenance
from launcher.experiment.run import RunFolder
from launcher.plan.run_plan import RunPlan, make_plan


def execute(
    plan: RunPlan,
    origin: Origin,
    earlier: RunFolder | None,
    open_folder: Callable[[Sequence[str]], RunFolder],
    adopt: bool = False,
) -> tuple[int, RunFolder]:
    """Return the exit status. `earlier` is the run's folder, if it has one already."""
    rebuild_cache = plan.config.rebuild_cache
    if rebuild_cache:  # it is an order for this launch, and no part of the run
        plan = make_plan(plan.config.model_copy(update={"rebuild_cache": False}))
    fingerprints, changes = Fingerprints(), []
    if earlier is not None:
        earlier.refuse_if_live()
        changes = list(earlier.provenance().changed_files(fingerprints))
        _refuse_changes(changes, adopt)
        if earlier.status().state == "finished" and earlier.config().train == plan.config.train:
            print("This run has finished already, so nothing was run.")
            print_summary(earlier)
            return 0, earlier

    with start_worker(plan) as worker:
        try:
            checked = worker.ask(Check(plan.config, origin, rebuild_cache))
        except WorkerDied as death:
            raise RunError(f"{death} while checking the task") from None
        refuse(checked.problems)
        if earlier is not None:
            _refuse_shortening(earlier, checked.steps or 0)
            if not changes and earlier.provenance().data != checked.data:
                changes = ["the task's data"]
                _refuse_changes(changes, adopt)
        files = fingerprints.of([*input_files(plan.config), *checked.code_files])
        folder = open_folder(changes)
        with writing_to(folder.path), folder.take() as writer:
            writer.freeze(plan, Provenance(origin, files, checked.data))
        signal = local.train(worker, Train(plan.config, origin, folder))

    print_summary(folder)
    state = folder.status().state
    return (0 if state == "finished" else 128 + signal if signal else 1), folder


def _refuse_changes(changes: Sequence[str], adopt: bool) -> None:
    refuse(
        f"{change}: has changed since the run started; put it back, use another name, or go on "
        "with --adopt"
        for change in changes
        if not adopt
    )


def _refuse_shortening(folder: RunFolder, steps: int) -> None:
    saved = max(folder.saved_steps(), default=0)
    if steps < saved:
        raise InputError(
            f"train: the run would now be {steps} steps long, but it has saved {saved}; "
            f"ask for at least train.steps={saved}"
        )
