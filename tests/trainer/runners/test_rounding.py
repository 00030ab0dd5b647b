import jax.numpy as jnp
import numpy as np
import pytest

from launcher.trainer.runners.xla.update import round_stochastically
from tests.helpers import LINE, assert_same_bits, column, saved_arrays, train

SIMULATED = (*LINE[2:], "hardware=ipu_pod4", "hardware.simulate=true", "precision=float16")


@pytest.mark.parametrize("value", [1.0001, -3.1415, 2 - 1e-4, 1e-8, 0.5, 0.0])
def test_it_picks_a_neighbour_so_that_the_mean_is_right(value):
    rounded = np.array(round_stochastically(jnp.full(40_000, value), jnp.uint32([1, 2])), float)
    gap = float(np.spacing(np.float16(abs(value))))
    assert (rounded == rounded.astype(np.float16)).all() and np.abs(rounded - value).max() < gap
    assert rounded.mean() == pytest.approx(value, abs=gap / 100)


def test_a_simulation_keeps_half_precision_weights_and_resumes_exactly():
    run = (*SIMULATED, "train.steps=20", "schedule=constant", "eval.max_examples=0")
    plain, rounding = train(*run), (*run, "hardware.stochastic_rounding=true")
    rounded = train(*rounding)
    assert set(column(rounded, "loss_scale")) == {128}
    assert column(rounded, "loss") == pytest.approx(column(plain, "loss"), rel=0.01)
    kernels = [saved_arrays(each)["trained.model.kernel"] for each in (plain, rounded)]
    assert [(x == x.astype(np.float16)).all() for x in kernels] == [False, True]
    resumed = train(*rounding, folder=train(*rounding, "train.steps=7"))
    assert_same_bits(saved_arrays(resumed), saved_arrays(rounded))
