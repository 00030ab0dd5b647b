from launcher.apps.protocol import plan_stored
from launcher.trackers.tracker import Trackers
from launcher.workers.attempt import Attempt
from launcher.workers.process_group import ProcessGroup
from launcher.workers.requests import Train
from tests.helpers import frozen_run, script


def test_the_ranks_meet_after_the_trackers_have_opened_and_before_the_work(monkeypatch):
    events = []
    monkeypatch.setattr(Trackers, "open", lambda *_: events.append("open"))
    monkeypatch.setattr(ProcessGroup, "all_gather", lambda _, x: events.append("meet") or [x])
    run = frozen_run(*script(""))
    request = Train(plan_stored(run.config()), run.provenance().origin, run)
    attempt = Attempt(request, ProcessGroup(), lambda: None)
    attempt.run(lambda _: events.append("work") or {"state": "finished"})
    assert events[-3:] == ["open", "meet", "work"]
