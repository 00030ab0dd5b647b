"""The manual's pages, and the blocks of code in them."""

import re

from tests.helpers import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    """Each on one line, without its comment. Those for the Lightning example are left out."""
    lines = _lines(blocks(page, "sh"))
    return [line for line in lines if line not in app_commands(page)]


def app_commands(page):
    """The commands that are typed in examples/lightning. tests/apps/hydra_app runs them."""
    return _lines(x for x in blocks(page, "sh") if page == "hydra-apps.md" or "train.py" in x)


def _lines(texts):
    lines = "".join(texts).replace("\\\n", " ").splitlines()
    return [re.sub(r"\s+# .*", "", line) for line in lines]
