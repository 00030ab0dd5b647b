"""Reaching the stand-in for PopART, and differentiating ONNX graphs."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ad
import pytest
from evaluation import Evaluator, session_of

from tests.helpers import ROOT, SMALL_BERT, SMALL_SPEECH, shared

SDK_PYTHON = ROOT / ".sdk-python" / "bin" / "python"

NO_DROPOUT = ("task.model.dropout=0", "task.model.attention_dropout=0")
TASKS = {
    "bert_pretraining": (*SMALL_BERT, *NO_DROPOUT),
    "squad": ("task=squad", *SMALL_BERT, *NO_DROPOUT),
    "mrpc": ("task=mrpc", *SMALL_BERT, *NO_DROPOUT),
    "fastspeech2": (*SMALL_SPEECH, "task.model.num_layers=2", "task.samples=1"),
    "spirals": ("task=spirals", "task.dropout=0"),
}


def stand_in(fault=""):
    """The override that runs the driver under Python 3.8, with the stand-in for its `popart`."""
    return f"hardware.python={json.dumps(stand_in_command(fault))}"


def stand_in_command(fault=""):
    if not SDK_PYTHON.exists():
        pytest.skip("Python 3.8 is not installed; run .ci/install-sdk-python")
    return [
        *("env", f"POPART_API={shared('popart_api.json')}", f"POPART_FAULT={fault}"),
        f"POPART_RECORD={Path.cwd() / 'sessions.jsonl'}",
        f"PYTHONPATH={Path(__file__).parent / 'stand_in'}",
        f"PYTHONPYCACHEPREFIX={os.environ['XDG_CACHE_HOME']}/python38",
        *("PYTHONDONTWRITEBYTECODE=", str(SDK_PYTHON)),
    ]


def recorded_sessions():
    return [json.loads(line) for line in Path("sessions.jsonl").read_text().splitlines()]


def outputs_and_gradients(model, inputs, loss):
    """By onnxruntime and onnx-ad, with dropout off."""
    evaluator = Evaluator(model, is_training=False)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    known = evaluator.forward(inputs | weights)
    if not weights:
        return known, {}
    newer = onnx.version_converter.convert_version(evaluator.without_detach(loss), 18)
    newer.ir_version = 8
    session = session_of(onnx_ad.reverse(newer, inputs=[*weights], layout="onnx"))
    known[f"adj_{loss}"] = np.ones(1, np.float32)
    feeds = {each.name: known[each.name] for each in session.get_inputs()}
    found = session.run([f"adj_{name}" for name in weights], feeds)
    return known, {name: x[..., 0] for name, x in zip(weights, found, strict=True)}
