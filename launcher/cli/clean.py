"""`launcher clean FOLDER`."""

from collections.abc import Sequence
from pathlib import Path

from launcher.cli.arguments import add_ranking_flags, count, folder_parser, is_confirmed
from launcher.cli.tables import console, number, table
from launcher.cli.watching import current_results
from launcher.config.goals import rules_of
from launcher.config.pretrained import MANIFEST
from launcher.config.values import format_bytes
from launcher.errors import InputError
from launcher.experiment.folder import Experiment, writing_to
from launcher.experiment.metrics import read_metrics, series
from launcher.experiment.ranking import Ranking, choose_ranking
from launcher.experiment.results import Result
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import result_weights, whole_steps


def main(words: Sequence[str]) -> int:
    parser = folder_parser("clean", "Keep only the result and best checkpoint of each ended run.")
    parser.add_argument("--top", type=count, metavar="N", help="and only of the best N runs")
    add_ranking_flags(parser)
    parser.add_argument("-y", "--yes", action="store_true", help="delete without asking")
    arguments = parser.parse_args(words)

    results = current_results(*Experiment.find(arguments.folder))
    ranking = choose_ranking(results, arguments.sort, arguments.goal)
    # Any other run needs its checkpoints to resume.
    ended = [r for r in ranking.sorted(results) if r.status.state in ("finished", "pruned")]
    losers = _beyond_top(ended, ranking, arguments.top, is_chosen=arguments.sort is not None)
    kept = {r.run: set() if r.run in losers else _worth_keeping(r.run, ranking) for r in ended}
    to_drop = {run: spare for run in kept if (spare := _other_checkpoints(run, kept[run]))}
    if ended:
        print(_criterion(ranking, has_top=bool(arguments.top)))
    if not to_drop:
        print("There is nothing to drop.")
        return 0

    sizes = {run: sum(map(_size, folders)) for run, folders in to_drop.items()}
    rows = (
        [
            r.run.path.name,
            number(r.metric(ranking.metric)) if ranking.metric in r.status.metrics else "",
            " ".join(sorted(folder.name for folder in kept[r.run])) or "none",
            " ".join(folder.name for folder in to_drop[r.run]),
            format_bytes(sizes[r.run]),
        ]
        for r in ended
        if r.run in to_drop
    )
    console.print(table(["run", ranking.metric, "keeps", "drops", "frees"], rows))
    if not (arguments.yes or is_confirmed(f"Delete {format_bytes(sum(sizes.values()))}?")):
        print("Nothing was deleted. Add --yes to drop these without being asked.")
        return 0
    for run, folders in to_drop.items():
        _drop(run, folders)
    print(f"Freed {format_bytes(sum(sizes.values()))}.")
    return 0


def _beyond_top(
    ranked: Sequence[Result], ranking: Ranking, top: int | None, is_chosen: bool
) -> set[RunFolder]:
    """The runs that keep nothing. `is_chosen` says whether --sort has named the metric."""
    if top is None or not ranked:
        return set()
    if top == 0:
        return {result.run for result in ranked}
    ranking.refuse_if_unranked("--top")
    is_noisy = any(rules_of(each.config).may_be_of_one_batch(ranking.metric) for each in ranked)
    if is_noisy and not is_chosen:
        raise InputError(
            f"--top: would go by {ranking.metric}, which is not measured on held-out data and may "
            "be that of one batch; name the metric to go by with --sort"
        )
    # A finished run that never reported the metric has not been compared with the others.
    return {
        result.run
        for result in ranked[top:]
        if ranking.metric in result.status.metrics or result.status.state == "pruned"
    }


def _criterion(ranking: Ranking, has_top: bool) -> str:
    if ranking.goal is None:
        return f"Each run keeps its result. The runs are unranked: {ranking.why_unranked}."
    if not (has_top or _curve(ranking)):
        return "Each run keeps its result; no held-out score tells its checkpoints apart."
    return f"Going by the {ranking.best_is} {ranking.metric} (goal: {ranking.goal})."


def _curve(ranking: Ranking) -> str | None:
    """The held-out metric by which one run's checkpoints can be compared."""
    name = ranking.metric.removeprefix("best_")
    return name if ranking.goal and name.startswith("eval_") else None


def _worth_keeping(run: RunFolder, ranking: Ranking) -> set[Path]:
    """The run's result, and the checkpoint with the best held-out score if that is another."""
    saved, result = whole_steps(run), result_weights(run)
    if not saved:
        return set()
    kept = {result if result and result.is_dir() else run.checkpoint(saved[-1])}
    if curve := _curve(ranking):
        scores = series(read_metrics(run), curve)
        # Of equals, one that is kept anyway, and else the newest.
        candidates = sorted(saved, key=lambda steps: (run.checkpoint(steps) not in kept, -steps))
        best = min(candidates, key=lambda steps: ranking.sort_key(scores.get(steps - 1)))
        kept.add(run.checkpoint(best))
    return kept


def _other_checkpoints(run: RunFolder, kept: set[Path]) -> list[Path]:
    # A script's checkpoints are its own, even if they are named like ours.
    ours = (file.parent for file in run.path.glob(f"checkpoints/*step-*/{MANIFEST}"))
    shared = (
        [] if kept else [file.parent for file in run.path.glob(f"checkpoints/frozen/{MANIFEST}")]
    )
    return [*sorted(folder for folder in ours if folder not in kept), *shared]


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _drop(run: RunFolder, folders: Sequence[Path]) -> None:
    with writing_to(run.path), run.take() as writer:
        if writer.status.state not in ("finished", "pruned"):
            raise InputError(f"{run.path}: has been resumed meanwhile; clean it when it has ended")
        for folder in filter(Path.exists, folders):
            writer.remove(folder)
