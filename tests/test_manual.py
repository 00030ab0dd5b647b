"""The manual's commands and examples.

A launch that later commands look at is run, on a tiny model. Any other is planned, with stand-ins
for its files: the hardware may not be here, and the tests of its feature run its like.
"""

import json
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from launcher.cli.main import COMMANDS, run
from tests.helpers import ROOT, SMALL_BERT, TINY_BERT, from_hub, shared

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TINY = (*SMALL_BERT, "task.generated_examples=32", "train.steps=2", "schedule.warmup_fraction=0")
LOOKED_AT = {"README.md": {"name=first", "name=rates"}, "debugging.md": {"name=watched"}}
FILES = (
    *("corpus/a.txt", "wiki/a.txt", "wiki/a_tokenised", "sample.bin", "dump/train_utt_ids.npy"),
    *("LJSpeech-1.1/metadata.csv", "train-v1.1.json", "dev-v1.1.json", "train.tsv", "dev.tsv"),
    "test.tsv",
)


def blocks(language):
    for page in PAGES:
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL):
            yield page.name, block


def as_tested(page, words):
    """None for what acts on a job that was only planned, or takes minutes."""
    if "outputs/seeds" in words or ("task=mrpc" in words and page == "tuning.md"):
        return None
    words = [re.sub(r"gs://|/mnt/", "", word) for word in words if word != "--compile"]
    if words[:1] == ["resume"]:
        return [
            re.sub(r"steps=(\d)\d+", lambda n: f"steps={3 if n[1] == '8' else 4}", x) for x in words
        ]
    if LOOKED_AT.get(page, set()) & set(words):
        return [*words, *TINY]
    return words if words and words[0] in (*COMMANDS, "--help") else ["plan", *words]


def test_every_command_and_example_works(monkeypatch, capsys):
    from_hub(TINY_BERT)
    for name in FILES:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("text\n")
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    for presets in ("bert_presets", "fastspeech2_presets"):
        shutil.copytree(
            shared(presets), "configs", dirs_exist_ok=True, copy_function=shutil.copyfile
        )
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "README.md", ".")

    tested = 0
    for page, block in blocks("sh"):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line.partition(" > ")[0], comments=True)
            if words[0] == "export":
                monkeypatch.setenv(*words[1].split("="))
            elif words[0] == "launcher" and (words := as_tested(page, words[1:])):
                assert run(words) == 0, (page, line, capsys.readouterr().err)
                tested += 1
    assert tested > 50

    monkeypatch.setenv("LAUNCHER_METRICS_FILE", "reported")
    for _, block in blocks("python"):
        exec(block, {"os": os, "json": json, "step": 0, "loss": 1, "score": 1})


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "benchmarks" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, (page.name, path, anchor)


def test_the_key_reference_is_up_to_date():
    written = runpy.run_path(str(ROOT / "docs" / "keys.py"))["reference"]()
    assert (ROOT / "docs" / "keys.md").read_text() == written, "run python docs/keys.py"
