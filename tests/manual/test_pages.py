import re
import runpy
from pathlib import Path

import pytest

from launcher.cli.main import run
from tests.helpers import ROOT
from tests.manual.pages import PAGES, blocks

# What begins with "# DIR/schedule/steps.yaml" is the option schedule=steps.
OPTIONS = {
    found.groups(): block
    for page in PAGES
    for block in blocks(page, "yaml")
    if (found := re.match(r"# DIR/(\w+)/(\w+)\.yaml", block))
}


@pytest.mark.parametrize(("group", "option"), OPTIONS)
def test_every_option_that_is_shown_can_be_chosen(group, option):
    Path(group).mkdir()
    Path(group, f"{option}.yaml").write_text(OPTIONS[group, option])
    assert run(["plan", "--config-dir", ".", f"{group}={option}", "task.data=generated"]) == 0


def test_every_link_leads_somewhere():
    for page in [*PAGES.values(), ROOT / "benchmarks" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, (page.name, path, anchor)


def test_the_key_reference_is_up_to_date():
    written = runpy.run_path(str(ROOT / "docs" / "keys.py"))["reference"]()
    assert (ROOT / "docs" / "keys.md").read_text() == written, "run python docs/keys.py"
