"""Each point is planned once, in the launcher. A worker is sent the plan."""

from pathlib import Path

import pytest

from launcher.apps.script.app import ScriptApp
from launcher.cli.main import run
from tests.helpers import runs_of, script

# Python runs this file first in every process that the launcher starts.
NO_PLANNING = """
import sys
if "launcher.workers.local_main" in sys.orig_argv:
    from launcher.apps.script.app import ScriptApp
    ScriptApp.plan = None
    open({proof!r}, "w").close()
"""
FAILS_ONCE = """
if args["x"] == "3" and not os.path.exists("tried"):
    open("tried", "w").close()
    sys.exit(1)
report(step=0, loss=float(args["x"]))
"""


@pytest.fixture
def planned(monkeypatch):
    """Runs a command, and returns `task.args.x` of each config that was planned for it."""
    calls, plan, proof = [], ScriptApp.plan, Path("site/in_a_worker").absolute()
    proof.parent.mkdir()
    Path("site/sitecustomize.py").write_text(NO_PLANNING.format(proof=str(proof)))
    monkeypatch.setenv("PYTHONPATH", str(proof.parent), prepend=":")

    def counted(self, config, context):
        calls.append(config.task.args["x"])
        return plan(self, config, context)

    def command(*words, status=0):
        calls.clear()
        assert run(words) == status
        assert proof.exists()
        return sorted(calls)

    monkeypatch.setattr(ScriptApp, "plan", counted)
    return command


def test_a_run_is_planned_once(planned):
    assert planned(*script(FAILS_ONCE, "task.args.x=1")) == [1]


def test_a_sweeps_points_are_planned_once_when_launched_repeated_or_resumed(planned):
    sweep = script(FAILS_ONCE, "-m", "name=x", "task.args.x=1,2,3")
    assert planned(*sweep, status=1) == [1, 2, 3]
    assert planned(*sweep, status=1) == [1, 2, 3]
    assert planned("resume", "outputs/x", "--failed") == [1, 2, 3]


def test_a_search_plans_the_ends_of_its_space_and_each_trial_once(planned):
    search = script(FAILS_ONCE, "-m", "name=x", "task.args.x=interval(0.0,1.0)", "search.trials=2")
    calls = planned(*search)
    assert calls == sorted([0, 1, *(each.config().task.args["x"] for each in runs_of("x"))])
    assert len(calls) == 4
