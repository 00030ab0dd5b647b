"""Prepared data follows the user's code, and that code's mistakes and side effects stay its own."""

import copy
import importlib
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import launcher
from launcher.trainer.data import copies
from launcher.trainer.data.batcher import Batcher
from launcher.trainer.data.cache import DataCache
from launcher.trainer.data.narrowing import damage
from launcher.trainer.data.order import DataOrder
from launcher.trainer.data.splits import Split
from tests.helpers import data_problems, plan, prepared_task, workload

BASE = """
import functools, jax.numpy as jnp, numpy as np, optax, launcher
class Base(launcher.Task):
    def __init__(self, **settings): pass
    def examples(self, split): return [{"x": 1.0, "y": 1.0}] * 64
    def init(self, key): return {"w": jnp.zeros(2)}
    def predict(self, params, example, dropout): return (params["w"] * example["x"]).sum()
    def losses(self, out, example): return {"square": (out - example["y"]) ** 2}
"""
MINE = ("task=line", "task._target_=mine.Mine", "batch.micro=8", "train.steps=2")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules into a new folder each time, from which they are then imported."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("mine")]:
            del sys.modules[name]

    def write(code, **others):
        folder = tmp_path / f"project{len(list(tmp_path.glob('project*')))}"
        for name, text in {"mine": BASE + textwrap.dedent(code), **others}.items():
            (file := folder / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        forget()
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()

    yield write
    forget()


PREPARING = """
    import mine_model, mine_helper
    SCALE = 1
    class Mine(Base):
        def prepare(self, workspace):
            self.folder = workspace.cached("mine", [], {}, BUILD)
        def build(self, folder):
            from mine_package.inner import lazy
            mine_helper.write(folder, SCALE * lazy.VALUE * self.counts(None) + 0)
        def counts(self, example): return 1  # counted
        def predict(self, params, example, dropout): return mine_model.WIDTH
"""
MODULES = {
    "mine_model": "WIDTH = 1",
    "mine_helper": "from mine_deep import OFFSET\n"
    "def write(folder, n): (folder / 'n').write_text(str(n + OFFSET))",
    "mine_deep": "OFFSET = 0",
    "mine_package/inner/lazy": "from .constants import VALUE",
    "mine_package/inner/constants": "VALUE = 1",
}


def prepare(project, build, old="", new=""):
    edited = {name: text.replace(old, new) for name, text in MODULES.items()}
    project(PREPARING.replace("BUILD", build).replace(old, new), **edited)
    data = prepared_task(*MINE, f"cache_dir={Path('cache').absolute()}")
    return data.task.folder, int((data.task.folder / "n").read_text()), data.cache.entries


@pytest.mark.parametrize(
    ("build", "old", "new"),
    [
        ("self.build", "+ 0)", "+ 1)"),
        ("self.build", "SCALE = 1", "SCALE = 2"),
        ("self.build", "OFFSET = 0", "OFFSET = 1"),
        ("self.build", "VALUE = 1", "VALUE = 2"),
        ("self.build", "return 1  # counted", "return 2"),
        ("lambda folder: self.build(folder)", "OFFSET = 0", "OFFSET = 1"),
        ("functools.partial(mine_helper.write, n=1)", "n=1", "n=2"),
    ],
)
def test_data_is_built_again_when_its_code_changes(project, build, old, new):
    _, before, recorded = prepare(project, build)
    _, after, recorded_now = prepare(project, build, old, new)
    assert (before, after) == (1, 2)
    assert (
        recorded == recorded_now == ["mine-aec8c9025ce6da5b3e31"]
    )  # as runs of release 0.1.0 have it


@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), ("# counted", ""), ("WIDTH = 1", "WIDTH = 2"), (".WIDTH", ".WIDTH + 1")],
)
def test_a_copy_of_the_project_or_an_edited_model_keeps_the_data(project, old, new):
    assert prepare(project, "self.build") == prepare(project, "self.build", old, new)


def test_what_the_launcher_itself_prepares_stays_where_it_was():
    cache = DataCache(Path("cache"), recalled={"a": b""})
    assert cache.recall("a") == Path("cache", "data", *cache.entries, "ready", "a")


def spoil(example):
    example["x"] += 1
    example["more"]["list"][0] += 1
    example["more"]["new"] = 1
    return example


def as_stacked(examples):
    return {"x": np.stack([spoil(each)["x"] for each in examples])}


def look_up(sparse):
    sparse["ids"].data += 1
    return {}


SPOILERS = {
    "augment": lambda self, example, rng: spoil(example),
    "counts": lambda self, example: spoil(example) and {},
    "collate": lambda self, examples, shards: as_stacked(examples),
    "lookup": lambda self, sparse: look_up(sparse),
    "score": lambda self, results: [spoil(example) for example in results],
}


@pytest.mark.parametrize("method", SPOILERS)
def test_a_method_that_changes_its_example_reaches_no_other_step(method):
    task = type("Spoiling", (launcher.Task,), {method: SPOILERS[method]})()
    sparse = {"ids": scipy.sparse.csr_array([[1.0]])} if method == "lookup" else {}
    examples = [{"x": np.zeros(2), "more": {"list": [0]}, **sparse} for _ in range(8)]
    split, layout = Split(task, examples), plan("task=line", "batch.micro=8").layout
    batcher = Batcher(task, (), layout, [0], split.example(0, [0]))
    for step in range(3):
        blocks = batcher.for_training(split, DataOrder(8, 8, 0, True, 1), range(step, step + 1))
        assert (blocks[0, 0].fields["x"] == (method in ("augment", "counts", "collate"))).all()
        task.score(batcher.for_evaluation(split, range(8))[0].values())
    assert all(not each["x"].any() and each["more"] == {"list": [0]} for each in examples)
    assert all(each.data == 1 for each in sparse.values())


def test_augment_gets_copies_of_objects_and_of_large_arrays_only_if_it_writes(monkeypatch):
    monkeypatch.setattr(copies, "MAX_COPIED_BYTES", 8)
    stored = {"record": SimpleNamespace(words=["a"]), "audio": np.zeros(9), "file": sys.__stdin__}
    before = copy.deepcopy(stored["record"])

    def louder(example):
        example["record"].words.append("b")
        example["audio"] += 1
        return example

    changed = copies.call_on_a_copy(louder, stored, None)
    assert (changed["record"].words, changed["audio"].sum()) == (["a", "b"], 9)
    assert (stored["record"], stored["audio"].sum()) == (before, 0)
    piece = copies.call_on_a_copy(lambda example: example["audio"][:2], stored, None)
    assert np.shares_memory(piece, stored["audio"])


RNG = np.random.default_rng(0)
NORMAL, UNIFORM = RNG.normal(size=64), RNG.random(64)
RUINED = {
    "seconds": (1.7e9 + np.arange(64), "float32"),
    "years of milliseconds": (1.4e12 + 3e11 * UNIFORM, "float32"),
    "padded times": (np.where(NORMAL > 0, 1.6e9 + 1e8 * UNIFORM, 0), "float32"),
    "one feature": (np.stack([NORMAL, 1.6e9 + 1e8 * UNIFORM], axis=1), "float32"),
    "Julian dates": (2460000 + UNIFORM / 2, "float32"),
    "overflow": (NORMAL * 1e39, "float32"),
    "underflow": (UNIFORM * 1e-60, "float32"),
    "years": (2000 + np.arange(32, dtype=np.float32), "bfloat16"),
    "latitudes": (37.7 + NORMAL / 20, "bfloat16"),
    "prices": (UNIFORM * 1e6, "float16"),
}
ORDINARY = {
    "normal": NORMAL,
    "a constant": np.full(64, 1234.5678),
    "sums of probabilities": 1 + np.round(NORMAL) * 2e-16,
    "missing values": np.where(NORMAL > 0, NORMAL, [np.nan, -np.inf] * 32),
    "long tails": np.exp(-((NORMAL * 9) ** 2)),
    "body temperatures": 37 + NORMAL / 2,
    "heights": 170 + 10 * NORMAL,
    "pixels": RNG.random((64, 8, 8, 3)) * 255,
    "position encodings": np.cos(np.arange(64)[:, None] / 10.0 ** np.arange(8)),
}


@pytest.mark.parametrize("case", RUINED)
def test_a_ruined_field_is_noticed(case):
    assert list(damage(RUINED[case][0], jnp.dtype(RUINED[case][1])))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_ordinary_fields_pass(dtype):
    large = {"revenue": np.exp(20 + NORMAL), "counts": np.round(UNIFORM * 1e10)}
    for case, values in (ORDINARY | (large if dtype != "float16" else {})).items():
        assert not list(damage(values, jnp.dtype(dtype))), case


def with_fields(x, y, more=""):
    rows = f"[{{'x': {x}, 'y': {y}}} for i in range(64)]"
    return f"class Mine(Base):\n    def examples(self, split): return {rows}\n    {more}"


def test_a_ruined_field_is_refused_by_name(project):
    project(with_fields("1.0", "1.7e9 + i"))
    assert "the field y holds what look like Unix times" in data_problems(*MINE)
    project(with_fields("2000.0 + i", "2000.0 + i"))
    (problem,) = data_problems(*MINE, "precision=bfloat16").splitlines()  # y stays in float32
    assert "the field x holds values too close for bfloat16" in problem
    assert "use precision=float32" in problem
    project(with_fields("1.0", "1e39"))
    assert "the field y holds 1e+39, which is infinite in float32" in data_problems(*MINE)


def test_times_that_the_task_centres_and_a_batch_of_close_values_are_not_refused(project):
    centre = "def augment(self, example, rng): return example | {'x': example['x'] - 1.7e9}"
    project(with_fields("1.7e9 + i", "5.0 + (i * 1e-9 if i >= 56 else i)", centre))
    fields = workload(*MINE, "train.shuffle=false").build(range(7, 8))[0, 0].fields
    assert fields["x"].ravel().tolist() == list(range(56, 64))
    assert (fields["y"] == 5).all()


OPTIMIZERS = {
    "optax.lbfgs(learning_rate)": "TypeError",
    "optax.GradientTransformation(lambda p: 1 / 0, None)": "ZeroDivisionError",
    "optax.GradientTransformation(lambda p: 'text', None)": "TypeError",
    "optax.GradientTransformation(lambda p: (), lambda g, s, p: ({}, s))": "ValueError",
    "optax.stateless_with_tree_map(lambda g, p: g[:, None])": "update() was given",
    "optax.sgd": "returned a function",
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_error_in_an_optimizer_names_it(project, optimizer):
    project(f"Mine = Base\ndef optimizer(learning_rate): return {optimizer}")
    problem = data_problems(*MINE, "+optimizer._target_=mine.optimizer")
    assert problem.startswith(f"optimizer._target_=mine.optimizer: {OPTIMIZERS[optimizer]}")


@pytest.mark.parametrize("curve", ["lambda step: 1 / step", "lambda step: None", "0.1"])
def test_an_error_in_a_schedule_names_it(project, curve):
    project(f"Mine = Base\ndef schedule(): return {curve}")
    problem = data_problems(*MINE, "+schedule._target_=mine.schedule")
    assert problem.startswith("schedule._target_=mine.schedule: ")


def test_a_corpus_that_an_example_refers_to_is_not_copied():
    corpus, other = (SimpleNamespace(tokens=np.zeros(2**20), seen=[]) for _ in range(2))
    same, copy = copies.call_on_a_copy(lambda example: example, (corpus, other), corpus)
    assert same is corpus and copy.seen is not other.seen
    assert np.shares_memory(copy.tokens, other.tokens) and not copy.tokens.flags.writeable
