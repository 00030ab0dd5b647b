"""Taking over from `@hydra.main`, in an app that the launcher has started."""

import os
from typing import Any

from hydra._internal import utils
from hydra._internal.hydra import Hydra

from launcher.apps.hydra_app.inside.composing import PointComposer
from launcher.apps.hydra_app.inside.job import run_frozen
from launcher.apps.hydra_app.inside.messages import MARKER, SERVE_VARIABLE, listen


def install() -> None:
    """Called while Hydra looks for plugins, which it does before it composes anything.

    Other Hydra programs that the app starts inherit our variables, but lack the marker.
    """
    run_app, get_mode = utils._run_app, Hydra.get_mode

    def mode_unless_marked(hydra: Any, config_name: Any, overrides: Any, **more: Any) -> Any:
        return None if MARKER in overrides else get_mode(hydra, config_name, overrides, **more)

    def take_over(**arguments: Any) -> None:
        if MARKER in (overrides := arguments["overrides"]):
            _take_over(
                arguments["hydra"], arguments["config_name"], arguments["task_function"], overrides
            )
        else:
            run_app(**arguments)

    utils._run_app = take_over  # type: ignore[assignment]
    Hydra.get_mode = mode_unless_marked  # type: ignore[method-assign,assignment]


def _take_over(hydra: Any, config_name: str | None, function: Any, overrides: list[str]) -> None:
    place = max(n for n, line in enumerate(overrides) if line == MARKER)
    # Beside the point's own, there may be overrides that the app or Lightning has added.
    composer = PointComposer(hydra, config_name, overrides[:place], overrides[place + 1 :])
    if (address := os.environ.pop(SERVE_VARIABLE, None)) is None:
        utils.run_and_report(lambda: run_frozen(composer, [], function))
        return
    from launcher.apps.hydra_app.inside.ending import exit_quickly, is_all_that_the_program_does
    from launcher.apps.hydra_app.inside.server import Server

    own = Server(composer, listen(address)).serve()  # it returns only in a forked run
    utils.run_and_report(lambda: run_frozen(composer, own, function))
    if is_all_that_the_program_does():
        exit_quickly(0)
