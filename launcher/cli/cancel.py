"""`launcher cancel FOLDER`."""

import time
from collections.abc import Sequence

from launcher.cli.arguments import folder_parser
from launcher.cli.tables import count_states
from launcher.experiment.folder import Experiment, writing_to
from launcher.experiment.run import ACTIVE, Stop

STOP = Stop("cancelled", "stopped by launcher cancel")
WAIT_SECONDS = 60.0
POLL_SECONDS = 0.2


def main(words: Sequence[str]) -> int:
    parser = folder_parser("cancel", "Ask runs to save and stop. `resume` takes them up again.")
    arguments = parser.parse_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    with writing_to(experiment.path):
        if arguments.folder.absolute() == experiment.path:
            with experiment.editing():  # so that no trial is drawn behind our back
                experiment.stop_file.touch()
                runs = experiment.runs()
        active = [run for run in runs if run.recorded_status().state in ACTIVE]
        for run in active:
            run.request_stop(STOP)
        deadline, waiting = time.monotonic() + WAIT_SECONDS, active
        while waiting and time.monotonic() < deadline:
            for run in waiting:
                run.record_unwatched_end(STOP.state, STOP.reason)
            time.sleep(POLL_SECONDS)
            waiting = [run for run in waiting if run.recorded_status().state in ACTIVE]

    print(count_states(run.status() for run in active) if active else "Nothing was left to cancel.")
    if waiting:
        print("Those still running will stop when their current step is done.")
    return 0
