"""The rules for the launch half's own keys, whatever the app."""

from collections.abc import Iterator

from launcher.config.fields import invalid, unused, unused_without
from launcher.config.goals import evaluation_goal, goal_of
from launcher.config.schema import Config
from launcher.config.sections import SearchSettings
from launcher.trackers.tracker import check_trackers


def check_launch(config: Config) -> Iterator[str]:
    yield from _name(config.name)
    if evaluation_goal(config.eval.metric, config.eval.goal) is None:
        yield invalid(
            "eval.metric",
            config.eval.metric,
            "is more better or worse? Add eval.goal=max or min",
            "eval.goal",
        )
    yield from _search(config)
    yield from config.cluster.problems(config)
    yield from check_trackers(config)


def _name(name: str | None) -> Iterator[str]:
    if name is None:
        return
    folders = name.split("/")
    if not name.isprintable() or any(folder in ("", ".", "..") for folder in folders):
        yield invalid(
            "name", name, "should name a folder inside output_dir; set output_dir to go elsewhere"
        )
    elif any(len(folder.encode()) > 255 for folder in folders):
        yield invalid("name", f"{name[:40]}...", "is too long for a folder; use at most 255 bytes")


def _search(config: Config) -> Iterator[str]:
    settings = config.search
    if settings.trials is None:
        yield from unused_without(
            settings, "search", list(SearchSettings.model_fields), "search.trials"
        )
        return
    if not settings.prune:
        yield from unused_without(settings, "search", ["prune_after_steps"], "search.prune=true")
        if settings.sampler == "random":
            yield from unused(settings, "search", ["startup_trials"], "with search.sampler=random")
    if settings.objective and goal_of(settings.objective, config.to_values()) is None:
        yield invalid(
            "search.objective",
            settings.objective,
            "is more better or worse? Add search.goal=max or min",
            "search.goal",
        )
