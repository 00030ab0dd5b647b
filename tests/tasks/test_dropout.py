import itertools

import jax.numpy as jnp
import numpy as np

from launcher import Dropout

ONES = jnp.ones((200, 500))


def dropout(*words, enabled=True):
    return Dropout(jnp.array(words, jnp.uint32), enabled)


def test_it_drops_the_given_share_and_keeps_the_mean():
    dropped = np.asarray(dropout(1, 2)(ONES, 0.25))
    assert abs((dropped == 0).mean() - 0.25) < 0.005
    np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3])


def test_calls_forks_keys_and_neighbours_are_uncorrelated():
    one = dropout(0, 0)
    sources = [one, one, one.fork(0), one.fork(1), dropout(0, 1), dropout(1, 0)]
    masks = [np.asarray(source(ONES, 0.5)).ravel() for source in sources]
    masks += [np.roll(masks[0], shift) for shift in (1, 2, 500)]
    for first, second in itertools.combinations(masks, 2):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.015


def test_evaluation_changes_nothing():
    assert dropout(1, 2, enabled=False)(ONES, 0.5) is ONES
