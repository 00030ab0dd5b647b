import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.clusters.common import files_holding
from tests.config.buckets import serving
from tests.helpers import launcher, only_run

TASK = """
import json, pathlib, launcher, jax.numpy as jnp

class Reader(launcher.Task):
    def __init__(self, train_files, notes_dir):
        files = [*map(pathlib.Path, train_files), pathlib.Path(notes_dir, "deep/weights")]
        pathlib.Path("seen.json").write_text(json.dumps({f.name: f.read_text() for f in files}))
    def examples(self, split):
        return [{"x": 1.0}] * 16 if split == "train" else None
    def init(self, key):
        return {"w": jnp.zeros(1)}
    def predict(self, params, example, dropout):
        return params["w"].sum()
    def losses(self, prediction, example):
        return {"squared": prediction**2}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "client"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_task_gets_local_copies_and_a_change_is_noticed(scheme, client, monkeypatch):
    if importlib.util.find_spec(client) is None:
        pytest.skip(f"{client} is not installed")
    Path("task").mkdir()
    Path("task/reader.yaml").write_text("_target_: reader.Reader\ntrain_files:\nnotes_dir:\n")
    Path("reader.py").write_text(TASK)
    objects = {
        "text/b.txt": b"B",
        "text/a 1.txt": b"A",
        "text/c.md": b"C",
        "model/deep/weights": b"W",
        "model/model.safetensors": safetensors.numpy.save({"w": np.ones(1, np.float32)}),
    }
    bucket = f"{scheme}://bucket"
    words = ("-cd", ".", "task=reader", "name=x", "cache_dir=cache", "infeed.skip_enqueue=true")
    words += (f"task.train_files={bucket}/text/*.txt", f"task.init_from={bucket}/model")
    words += (f"task.notes_dir={bucket}/model/",)
    with serving(objects, monkeypatch) as server:
        missing = launcher("plan", *words, f"task.init_from={bucket}/modle", status=2).stderr
        assert f"no file is at {bucket}/modle" in missing
        launcher(*words)
        assert json.loads(Path("seen.json").read_text()) == {
            "a 1.txt": "A",
            "b.txt": "B",
            "weights": "W",
        }
        frozen = only_run("x").config().task.train_files
        assert (frozen, server.downloads) == ([f"{bucket}/text/{n}.txt" for n in ("a 1", "b")], 4)
        objects["text/b.txt"] = b"X"
        assert "b.txt: has changed" in launcher("resume", "outputs/x", status=2).stderr
    assert files_holding("planted-secret") == []
