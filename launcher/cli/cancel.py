"""`launcher cancel FOLDER`."""

from collections.abc import Sequence

from launcher.cli.arguments import folder_parser
from launcher.cli.tables import count_states
from launcher.clusters.cancelling import cancel
from launcher.errors import RunError
from launcher.experiment.folder import Experiment


def main(words: Sequence[str]) -> int:
    parser = folder_parser("cancel", "Ask runs to save and stop. `resume` takes them up again.")
    arguments = parser.parse_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    is_whole = arguments.folder.absolute() == experiment.path
    done = cancel(experiment, runs, is_whole)
    states = count_states(run.status() for run in done.asked)
    print(states if done.asked else "No run was left to cancel.")
    if done.still_saving:
        print("Those still running will stop when they have saved.")
    if done.problems and (done.asked or is_whole):
        raise RunError(f"{done.problems[0]}\nJobs that are still queued will end as they start.")
    return 0
