import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.trainer.data.order import DataOrder, permute
from launcher.trainer.plan.schedules import Cadence, host_calls


@given(st.integers(1, 3000), st.integers(0, 100))
@settings(deadline=None, database=None)
def test_a_permutation_has_every_index_once(size, seed):
    assert sorted(permute(np.arange(size), size, (seed,))) == list(range(size))


def test_epochs_and_seeds_give_unrelated_orders():
    orders = [
        DataOrder(1000, 1000, seed, True, 1).indices(epoch) for seed in (0, 1) for epoch in (0, 1)
    ]
    correlations = np.corrcoef([np.arange(1000), *orders])
    assert np.abs(correlations - np.eye(5)).max() < 0.1


def test_a_host_call_ends_where_something_is_due():
    calls = host_calls(1, 15, 4, Cadence((6,), 15))
    assert [(call.start, call.stop) for call in calls] == [
        (1, 5),
        (5, 6),
        (6, 10),
        (10, 12),
        (12, 15),
    ]
