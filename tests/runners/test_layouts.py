import numpy as np
import pytest

from tests.helpers import SMALL_BERT, column, lines, train

RUN = (*SMALL_BERT, "train.steps=10", "schedule.learning_rate=0.01", "checkpoint.keep_last=0")


@pytest.fixture(scope="module")
def one_batch_of_eight(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reference"))
        return train(*RUN, "batch.micro=8")


@pytest.mark.parametrize(
    "layout",
    [
        "batch.micro=4 batch.accumulation=2",
        "batch.micro=4 batch.replicas=2",
        "batch.micro=2 batch.replicas=2 batch.global_size=8 batch.device_iterations=4",
    ],
)
def test_the_layout_does_not_change_the_losses(layout, one_batch_of_eight):
    folder = train(*RUN, *layout.split())
    for name in ("loss", "mlm_loss", "gradient_norm", "eval_loss"):
        np.testing.assert_allclose(
            column(folder, name), column(one_batch_of_eight, name), atol=1e-4
        )


def test_dropout_was_on(one_batch_of_eight):
    folder = train(*RUN, "batch.micro=8", "task.model.dropout=0", "task.model.attention_dropout=0")
    assert abs(lines(folder)[0]["loss"] - lines(one_batch_of_eight)[0]["loss"]) > 1e-3


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_half_precision_stays_near_float32(precision, tolerance, one_batch_of_eight):
    folder = train(*RUN, "batch.micro=8", f"precision={precision}", "schedule.loss_scale.value=128")
    gaps = np.abs(np.subtract(column(folder, "loss"), column(one_batch_of_eight, "loss")))
    assert 1e-5 < gaps.max() < tolerance
