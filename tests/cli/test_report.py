"""The report, in headless Chromium with no network."""

import json
import shutil
from pathlib import Path

import pytest

from launcher.cli import report
from launcher.report.curves import thinned
from tests.helpers import ended_runs, script

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

TEXTS = ["</script><img src=x onerror=alert(1)>", "<b>%{y}</b> &amp; 日本"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("report"))
        texts = "task.args.text=" + ",".join(f"'{text}'" for text in TEXTS)
        words = script(
            "", texts, "task.args.rate=2,10", "seed=0,1", "task.args.token=hunter2hunter2"
        )
        runs = ended_runs("x", *words, loss=lambda rate, seed, text, **_: rate + seed + len(text))
        for run in runs:
            loss = run.status().metrics["loss"]
            lines = [{"step": n, "loss": loss + 2 - n, "<i>rare</i>": n} for n in range(3)]
            run.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        worst = max(runs, key=lambda run: run.status().metrics["loss"])
        worst.log_file.write_text("Traceback <u>last words</u>")
        with worst.take() as writer:
            writer.update(
                state="failed", failure_kind="divergence", reason="<s>NaN</s>", seconds=61
            )
        report.main(["outputs/x"])
        return Path("outputs/x/report.html").absolute()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic", "--disable-gpu"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser, file):
    """Any error, dialog or request fails the test."""
    page, events = browser.new_page(offline=True, viewport={"width": 1300, "height": 2000}), []
    page.on("pageerror", events.append)
    page.on("dialog", events.append)
    page.on("console", lambda message: message.type == "error" and events.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
    page.goto(file.as_uri())
    yield page
    assert page.locator("body img, td b, td s, label i, dialog u").count() == 0
    page.close()
    assert not events


def column(page, heading, table="runs"):
    place = page.locator(f"#{table} th").all_text_contents().index(heading)
    return page.locator(f"#{table} td:nth-child({place + 1})").all_text_contents()


def point_at(page, marker):
    box = marker.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def test_filters_and_hiding_reach_the_charts_and_tables(page):
    curves = page.locator("#curves .scatterlayer .trace")
    expect(curves).to_have_count(8)
    page.fill("#filter", "rate < 5 日本")
    expect(curves).to_have_count(2)
    assert (column(page, "seed"), column(page, "mean loss", "groups")) == (["0", "1"], ["22.5"])
    page.locator("#legend button").first.click()
    expect(curves).to_have_count(1)
    assert column(page, "mean loss", "groups") == ["23"]
    page.fill("#filter", "rat=1")
    expect(page.locator("#mistake")).to_contain_text("No run has the key or metric rat.")
    page.click("#reset")
    expect(page.locator("#count")).to_have_text("8 of 8 runs, 1 diverged")

    page.get_by_label("<i>rare</i>").check()
    expect(page.locator("#curves figcaption")).to_have_text(["loss", "<i>rare</i>"])


def test_hover_gives_the_run_and_its_value_as_text(page):
    point_at(page, page.locator("#curves .trace").last.locator(".point").last)
    label = f"task.args.text={TEXTS[1]} task.args.rate=2 seed=0"
    expect(page.locator("#curves .hovertext")).to_have_text(f"{label}step 2loss 22")
    expect(page.locator("#runs tr.chosen")).to_contain_text("22")
    point_at(page, page.locator("#parallel .trace").last.locator(".point").last)
    expect(page.locator("#parallel .hovertext")).to_have_text(f"{label}loss 22")


def test_a_box_on_an_axis_keeps_its_runs(page):
    best = page.locator("#parallel .trace").last.locator(".point").last.bounding_box()
    page.mouse.move(best["x"] - 40, best["y"] - 25)
    page.mouse.down()
    page.mouse.move(best["x"] + 40, best["y"] + 12, steps=5)
    page.mouse.up()
    expect(page.locator("#count")).to_have_text("2 of 8 runs")
    assert column(page, "loss") == ["22", "23"]


def test_sorting_goes_by_number_and_a_run_shows_its_details(page, file):
    assert set(column(page, "task.args.text")) == set(TEXTS)
    heading = page.locator("#runs th button", has_text="task.args.rate")
    heading.click()
    assert column(page, "task.args.rate") == ["2"] * 4 + ["10"] * 4
    heading.click()
    assert column(page, "task.args.rate") == ["10"] * 4 + ["2"] * 4

    page.locator("#runs tr", has_text="diverged").locator("button").click()
    for text in "<s>NaN</s>", "<u>last words</u>", "0:01:01", f"task.args.text{TEXTS[0]}":
        expect(page.locator("#details")).to_contain_text(text)
    assert "hunter2" not in file.read_text()


def test_a_thinned_curve_keeps_its_spike_and_its_gap():
    steps, values = thinned(dict.fromkeys(range(9000), 1.0) | {4321: 50.0, 7000: float("nan")})
    assert len(steps) <= 303 and (values[steps.index(4321)], values[steps.index(7000)]) == (
        50,
        None,
    )
