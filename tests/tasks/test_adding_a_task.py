"""A built-in task is one folder of launcher/tasks/ and a YAML file, and no other code names it."""

import re
import shutil
from pathlib import Path

import pytest

from launcher.tasks.settings import built_in_tasks
from tests.helpers import ROOT, launcher, only_run, problems, write_files

TASKS = ROOT / "launcher" / "tasks"
# Graphcore's presets are files for particular models, so their translation has to name those.
ABOUT_PRESETS = ("launcher/trainer/presets", "launcher/cli/convert.py")

NEW_TASK = {
    "conf/task/slope.yaml": "_target_: launcher.tasks.slope.task.Slope\n",
    "launcher/tasks/slope/__init__.py": "",
    "launcher/tasks/slope/settings.py": """
from launcher.errors import Problem
from launcher.tasks.settings import BuiltInTask


class SlopeSettings(BuiltInTask):
    TARGET = "launcher.tasks.slope.task.Slope"

    low: float = 0.0
    high: float = 1.0

    @property
    def lacks_files(self):
        return False

    def problems(self, is_inference):
        yield from super().problems(is_inference)
        if self.low >= self.high:
            yield Problem(f"task.low={self.low}: is not below task.high; lower it", "task.low")

    def data_notes(self, is_inference):
        yield f"the points lie between {self.low} and {self.high}"


SETTINGS = SlopeSettings
""",
    "launcher/tasks/slope/task.py": """
import numpy as np

from launcher.tasks.protocol import Task


class Slope(Task):
    def __init__(self, train_files, eval_files, low, high):
        self.points = np.linspace(low, high, 16, dtype=np.float32)

    def examples(self, split):
        return [{"x": x} for x in self.points]

    def init(self, key):
        return {"slope": np.zeros((), np.float32)}

    def predict(self, params, example, dropout):
        return params["slope"] * example["x"]

    def losses(self, prediction, example):
        return {"loss": (prediction - 2 * example["x"]) ** 2}
""",
}


@pytest.fixture
def checkout_with_a_new_task(monkeypatch):
    for folder in ("launcher", "conf"):
        shutil.copytree(ROOT / folder, Path("checkout", folder))
    write_files({f"checkout/{name}": text for name, text in NEW_TASK.items()})
    monkeypatch.setenv("PYTHONPATH", str(Path("checkout").absolute()))


def test_shared_code_names_no_built_in_task():
    folders = [file.parent for file in TASKS.glob("*/settings.py")]
    assert set(built_in_tasks()) <= {folder.name for folder in folders}
    names = "|".join(folder.name.replace("_", "_?") for folder in folders)
    # As a word, or as a part of a name in snake case or in camel case.
    pattern = re.compile(rf"(?<![a-z])(?i:{names})(?![a-z])|(?<=[a-z])(?=[A-Z])(?i:{names})")
    exempt = [*folders, *(ROOT / path for path in ABOUT_PRESETS)]
    found = [
        f"{file.relative_to(ROOT)}:{number}: {line.strip()}"
        for file in (ROOT / "launcher").rglob("*.py")
        if not any(map(file.is_relative_to, exempt))
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if pattern.search(line.partition("# ")[0])
    ]
    assert found == []


def test_a_new_folder_is_planned_by_its_own_settings_without_jax(
    checkout_with_a_new_task, monkeypatch
):
    refused = launcher("plan", "task=slope", "task.low=2", status=2).stderr
    assert "task.low=2.0: is not below task.high" in refused
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = launcher("plan", "task=slope", "task.high=3")
    assert "note: the points lie between 0.0 and 3.0" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and "jax" not in imported


@pytest.mark.slow
def test_a_new_folder_trains(checkout_with_a_new_task):
    launcher("task=slope", "name=new", "train.steps=2")
    status = only_run("new").status()
    assert (status.state, status.steps_done) == ("finished", 2)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("task=line", "needs task.skip_padding"),
        ("task=bert_pretraining", "this task has no padding that can be skipped"),
        ("task=mrpc task.model.mask_padding=false", "needs task.model.mask_padding=true"),
        ("task=squad task.sequence_length=32", "all below the task's length of 32"),
    ],
)
def test_the_task_says_whether_length_buckets_apply(words, reason):
    (problem,) = problems(*words.split(), "execution_mode.length_buckets=[32]")
    assert reason in problem
