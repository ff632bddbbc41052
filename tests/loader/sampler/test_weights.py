"""Dividing the draws among the components of a mix."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dz.loader.sampler.weights import WeightTree, whole_weights


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(0, 10**15), st.integers(1, 300))
def test_any_stretch_of_draws_meets_the_weights(weights, first, count):
    counts = np.zeros(len(weights))
    for part, _, places in WeightTree.of(weights).assign(first, np.arange(count)):
        counts[part] = len(places)
    assert counts.sum() == count
    assert np.abs(counts - count * np.array(weights) / sum(weights)).max() < 2
    exact = {part: len(places) for part, _, places in WeightTree.of(weights).assign(first, np.arange(sum(weights)))}
    assert exact == dict(enumerate(weights))


def test_weights_become_the_smallest_whole_numbers():
    assert whole_weights([0.75, 0.25]) == whole_weights([3e300, 1e300]) == [3, 1]
    assert whole_weights([0.1, 0.2, 0.7]) == [1, 2, 7]
    assert min(whole_weights([1, 1e-12])) == 1
