"""What stands in metrics.jsonl, the status and TensorBoard after a script's reports."""

import json
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from launcher.apps.program.metric_history import MetricHistory
from launcher.apps.program.metrics import ProgramMetrics
from launcher.apps.protocol import plan_stored
from launcher.experiment.metrics import read_metrics, series
from launcher.trackers.tracker import Trackers
from tests.helpers import frozen_run, lines, script


@pytest.fixture
def run():
    return frozen_run(*script("", "log.tensorboard=true"))


@contextmanager
def attempt(run):
    with run.take() as writer:
        writer.update(attempts=writer.status.attempts + 1)
        (trackers := Trackers()).open(plan_stored(run.config()), writer)
        metrics = ProgramMetrics(writer, trackers)
        yield metrics
        metrics.close()
        trackers.close(writer.status)


def text(reports):
    return "".join(json.dumps(line) + "\n" for line in reports)


def report(run, *reports):
    with attempt(run) as metrics:
        for line in reports:
            with metrics.inbox.open("a") as inbox:
                inbox.write(text([line]))
            metrics.read()


def losses(steps, value):
    return [{"step": step, "loss": value} for step in steps]


def events(run):
    files = sorted(run.tensorboard.iterdir())
    return [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]


def assert_recorded(run, expected, **last):
    """Every event counts, so this holds for readers that drop none as well."""
    points = sorted((x["step"], *each) for x in expected for each in x.items() if each[0] != "step")
    stored = [(x["step"], *each) for x in lines(run) for each in x.items() if each[0] != "step"]
    shown = [(x.step, v.tag, v.simple_value) for x in events(run) for v in x.summary.value]
    assert sorted(stored) == sorted(shown) == points
    assert run.status().metrics == {"step": points[-1][0], **last}
    assert run.status().steps_done == points[-1][0] + 1


@pytest.mark.parametrize("heading", [{"size": 7}, {"size": 7, "loss": 9}])
@pytest.mark.parametrize("resumed_at", [4, 5, 6])
def test_earlier_metrics_survive_a_first_line_at_step_0(run, heading, resumed_at):
    report(run, {"step": 0, "size": 7}, *losses(range(6), 1))
    report(run, {"step": 0, **heading}, *losses(range(resumed_at, 8), 2))
    kept = [{"step": 0, "loss": 1, **heading}, *losses(range(1, resumed_at), 1)]
    assert_recorded(run, kept + losses(range(resumed_at, 8), 2), size=7, loss=2)


def test_a_resume_that_reports_only_step_0_keeps_the_last_values(run):
    report(run, *losses(range(3), 1))
    report(run, {"step": 0, "loss": 9})
    assert_recorded(run, losses([0], 9) + losses([1, 2], 1), loss=1)


def test_a_script_that_starts_over_replaces_its_curves(run):
    report(run, *losses(range(6), 1), {"step": 5, "score": 3})
    report(run, *losses(range(3), 2))
    assert_recorded(run, losses(range(3), 2), loss=2)


def test_a_resume_drops_what_was_abandoned_and_keeps_the_times_of_the_rest(run):
    report(run, *losses(range(3), 1), {"step": 2, "score": 3}, *losses([3, 4], 1))
    before = {x.step: x.wall_time for x in events(run) if x.summary.value}
    report(run, {"step": 2, "loss": 2}, {"step": 2, "score": 3}, {"step": 3, "loss": 2})
    expected = [*losses([0, 1], 1), *losses([2, 3], 2), {"step": 2, "score": 3}]
    assert_recorded(run, expected, loss=2, score=3)
    assert [x.wall_time for x in events(run) if x.step == 1] == [before[1]]

    report(run, {"step": 1, "loss": 4})
    assert_recorded(run, losses([0], 1) + losses([1], 4), loss=4)


def test_a_metric_that_is_counted_in_epochs_leaves_the_others_alone(run):
    def epochs(numbers, value):
        for n in numbers:
            yield from (*losses([10 * n, 10 * n + 5], value), {"step": n, "score": value})

    report(run, *epochs(range(4), 1))
    report(run, *epochs([2, 3], 2))
    assert_recorded(run, [*epochs([0, 1], 1), *epochs([2, 3], 2)], loss=2, score=2)


def test_within_an_attempt_a_late_line_drops_nothing_and_a_restart_only_its_own_metrics(run):
    late = {"step": 1, "loss": 5}
    report(run, *losses(range(4), 1), late, {"step": 4, "loss": 1, "other": 3}, *losses([2, 3], 2))
    expected = [*losses([0], 1), late, *losses([2, 3], 2), {"step": 4, "other": 3}]
    assert_recorded(run, expected, loss=2, other=3)


def test_lines_without_a_step_count_on_after_a_first_line_at_step_0(run):
    for value in (1, 2):
        report(run, {"step": 0, "size": 7}, {"loss": value}, {"loss": value})
    expected = [{"step": 0, "size": 7}, *losses([1, 2], 1), *losses([3, 4], 2)]
    assert_recorded(run, expected, size=7, loss=2)


LONG = losses(range(4000), 1)
REWRITES = {
    "one line each time": ([losses([n], 3 - n) for n in range(3)], None),
    "the same length": ([losses(range(3), 1), losses(range(3), 2)], losses(range(3), 2)),
    "longer": ([losses(range(2), 1), losses(range(4), 2.5)], losses(range(4), 2.5)),
    "shorter": ([losses(range(4), 1), losses(range(2), 2)], losses(range(2), 2)),
    "a single line": ([losses(range(4), 1), losses([0], 2)], losses([0], 2)),
    "the whole history, without steps": (
        [[{"loss": 3}], [], [{"loss": 3}, {"loss": 2}], [{"loss": 3}, {"loss": 4}, {"loss": 1}]],
        losses([0], 3) + losses([1], 4) + losses([2], 1),
    ),
    "one line each time, without steps": (
        [[{"loss": 3}], [{"loss": 2}]],
        losses([0], 3) + losses([1], 2),
    ),
    "in the middle of a long file": (
        [LONG, changed := [*LONG[:2000], *losses([2000], 2), *LONG[2001:]]],
        changed,
    ),
}


@pytest.mark.parametrize("how", ["in place", "by rename", "with no last newline"])
@pytest.mark.parametrize("case", REWRITES)
def test_a_file_that_is_written_anew_is_read_again(run, case, how):
    versions, expected = REWRITES[case]
    expected = expected or [line for version in versions for line in version]
    with attempt(run) as metrics:
        for version in versions:
            file = metrics.inbox.with_suffix(".new") if how == "by rename" else metrics.inbox
            file.write_text(text(version).rstrip() if "newline" in how else text(version))
            file.replace(metrics.inbox)
            metrics.read()
    assert_recorded(run, expected, loss=expected[-1]["loss"])
    assert not run.status().notes


def test_half_a_line_waits_for_its_other_half(run):
    with attempt(run) as metrics, metrics.inbox.open("w") as inbox:
        for character in text(losses(range(2), 10)):
            print(character, end="", file=inbox, flush=True)
            metrics.read()
    assert_recorded(run, losses(range(2), 10), loss=10)
    assert not run.status().notes


def test_a_curve_is_in_the_order_of_its_steps(run):
    report(run, *losses([2, 0, 4], 1))
    assert list(series(read_metrics(run), "loss")) == [0, 2, 4]


@settings(deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.floats(0, 1), st.integers(2, 9)), max_size=5))
def test_any_series_of_resumes_gives_the_curve_of_the_steps_that_led_to_the_end(attempts):
    stored, expected = [], []
    for number, (has_heading, share_kept, steps) in enumerate(attempts):
        start = round(share_kept * len(expected))
        expected[start:] = [number] * steps
        history = MetricHistory(stored.copy)
        stored += [history.add(0, {"size": 1})] if has_heading else []
        for step in range(start, start + steps):
            stored.append(history.add(step, {"loss": number}))
        history.finish()
        stored = history.lines()
    assert [(x["step"], x["loss"]) for x in stored if "loss" in x] == list(enumerate(expected))
