import jax
import numpy as np
import pytest

from launcher.tasks.bert.model import activate, position_table
from launcher.tasks.bert.settings import BertModelSettings
from launcher.tasks.dropout import Dropout
from tests.helpers import SMALL_BERT, prepared_task

X = np.linspace(-3, 3, 7)
ROWS, COLUMNS = np.arange(512)[:, None], np.arange(16)
ANGLES = ROWS * 10000.0 ** (-COLUMNS[:8] / 7)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gelu_sigmoid", X / (1 + np.exp(-1.702 * X))),
        ("gelu_tanh", X / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (X + 0.044715 * X**3)))),
        ("leaky_relu", np.maximum(X, 0.3 * X)),
        ("relu", np.maximum(X, 0)),
    ],
)
def test_activations(name, expected):
    found = activate(X, BertModelSettings(activation=name, relu_leak=0.3))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cosine", 0.02 / 0.707 * np.cos(8 * np.pi * ROWS * COLUMNS / 16)),
        ("sinusoid", np.hstack([np.sin(ANGLES), np.cos(ANGLES)])),
    ],
)
def test_position_tables(name, expected):
    found = position_table(None, BertModelSettings(hidden_size=16, position_init=name))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_padding_mask_and_the_lookups_gradient_can_be_turned_off(is_on):
    words = (f"task.model.{name}={is_on}" for name in ("mask_padding", "train_word_lookup"))
    task = prepared_task(*SMALL_BERT, *words).task
    params, dropout = jax.jit(task.init)(jax.random.key(0)), Dropout(np.zeros(2, np.uint32), False)
    example = {"tokens": np.arange(16), "segments": np.zeros(16, int), "length": 9}
    layer = jax.tree.map(lambda leaf: leaf[0], params["layers"])

    def first_output(x):
        return task.layer(layer, x, example, dropout)[0, 0]

    def total(params):
        return task.word_embedding(params, None, example, dropout).sum()

    seen = jax.jit(jax.grad(first_output))(params["word_embedding"]["table"][:16])
    assert (not seen[9:].any()) == is_on
    assert jax.grad(total)(params)["word_embedding"]["table"].any() == is_on
