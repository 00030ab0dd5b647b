"""`launcher clean FOLDER`."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.cli.arguments import add_ranking_flags, count, folder_parser
from launcher.cli.tables import console, table
from launcher.cli.watching import current_results
from launcher.config.pretrained import MANIFEST
from launcher.config.values import spell_bytes
from launcher.errors import InputError
from launcher.experiment.folder import Experiment, writing_to
from launcher.experiment.metrics import read_metrics, series
from launcher.experiment.run import RunFolder
from launcher.sweeps.ranking import Ranking, choose_ranking


def main(words: Sequence[str]) -> int:
    parser = folder_parser("clean", "Keep only the best checkpoint of each run that has ended.")
    parser.add_argument("--top", type=count, metavar="N", help="and only of the best N runs")
    add_ranking_flags(parser)
    parser.add_argument("-y", "--yes", action="store_true", help="delete without asking")
    arguments = parser.parse_args(words)

    results = current_results(*Experiment.find(arguments.folder))
    ranking = choose_ranking(results, arguments.sort, arguments.goal)
    # Any other run needs its checkpoints to resume.
    ended = [r.run for r in ranking.sorted(results) if r.status.state in ("finished", "pruned")]
    keepers = set(ended[: arguments.top])
    kept = {run: _best_checkpoint(run, ranking) if run in keepers else None for run in ended}
    doomed = {run: spare for run in ended if (spare := _other_checkpoints(run, kept[run]))}
    if not doomed:
        print("There is nothing to drop.")
        return 0

    sizes = {run: sum(map(_size, folders)) for run, folders in doomed.items()}
    rows = (
        [
            run.path.name,
            best.name if (best := kept[run]) else "none",
            " ".join(f.name for f in folders),
            spell_bytes(sizes[run]),
        ]
        for run, folders in doomed.items()
    )
    console.print(table(["run", "keeps", "drops", "frees"], rows))
    if not (arguments.yes or _is_confirmed(spell_bytes(sum(sizes.values())))):
        print("Nothing was deleted. Add --yes to drop these without being asked.")
        return 0
    for run, folders in doomed.items():
        _drop(run, folders)
    print(f"Freed {spell_bytes(sum(sizes.values()))}.")
    return 0


def _best_checkpoint(run: RunFolder, ranking: Ranking) -> Path | None:
    """Of equals, such as those that were never scored, the newest."""
    scores = series(read_metrics(run), ranking.metric.removeprefix("best_"))

    def badness(steps_done: int) -> float:
        score = scores.get(steps_done - 1, math.nan)
        return ranking.sort_key(None if math.isnan(score) else score)

    best = min(reversed(run.saved_steps()), key=badness, default=None)
    return None if best is None else run.checkpoint(best)


def _other_checkpoints(run: RunFolder, kept: Path | None) -> list[Path]:
    # A script's checkpoints are its own, even if they are named like ours.
    ours = (file.parent for file in run.path.glob(f"checkpoints/*step-*/{MANIFEST}"))
    return sorted(folder for folder in ours if folder != kept)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _is_confirmed(size: str) -> bool:
    if not sys.stdin.isatty():
        return False
    print(f"Delete {size}? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _drop(run: RunFolder, folders: Sequence[Path]) -> None:
    with writing_to(run.path), run.take() as writer:
        if writer.status.state not in ("finished", "pruned"):
            raise InputError(f"{run.path}: has been resumed meanwhile; clean it when it has ended")
        for folder in filter(Path.exists, folders):
            writer.remove(folder)
