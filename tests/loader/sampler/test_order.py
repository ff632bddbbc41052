"""The order of rows, with no I/O."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dz.core.hashing import digest
from dz.loader.sampler.grid import Grid
from dz.loader.sampler.order import Component, RowOrder, permutation


@st.composite
def grids(draw, most=600):
    piece = draw(st.integers(1, 20))
    sizes = 2 ** draw(st.integers(0, 4)), draw(st.integers(1, 9)), piece * draw(st.integers(1, 12))
    return Grid(draw(st.integers(1, most)), piece, *sizes)


def rows(order, epoch, intervals=None):
    draws = order.draws(epoch, [(0, order.epoch_size)] if intervals is None else intervals)
    return [int(row) for found in draws for row in found.rows[found.picks]]


def plain(grid, seed=0, **options):
    return RowOrder([grid], [Component(0)], shuffle=True, seed=seed, **options)


@given(grids(), st.integers(-5, 2**70), st.integers(0, 10**6))
def test_an_epoch_is_a_permutation(grid, seed, epoch):
    assert sorted(rows(plain(grid, seed), epoch)) == list(range(grid.rows))


@given(grids(), st.data())
def test_a_stretch_is_the_same_wherever_reading_began(grid, data):
    start, stop = sorted(data.draw(st.integers(0, grid.rows)) for _ in range(2))
    assert rows(plain(grid), 3, [(start, stop)]) == rows(plain(grid), 3)[start:stop]


@given(grids(), st.data(), st.booleans())
def test_a_subset_gives_each_member_as_often_as_it_was_listed(grid, data, shuffle):
    members = data.draw(st.lists(st.integers(0, grid.rows - 1), min_size=1, max_size=200))
    found = rows(RowOrder([grid], [Component(0, np.array(members))], shuffle=shuffle, seed=1), 2)
    assert sorted(found) == sorted(members)
    assert shuffle or found == members


@settings(max_examples=60)
@given(st.lists(st.tuples(grids(80), st.integers(1, 7)), min_size=1, max_size=4), st.integers(1, 300), st.booleans())
def test_each_part_of_a_mix_runs_through_its_rows_before_it_repeats(parts, epoch_size, shuffle):
    weighted = [Component(number, None, weight) for number, (_, weight) in enumerate(parts)]
    order = RowOrder([grid for grid, _ in parts], weighted, shuffle=shuffle, seed=0, epoch_size=epoch_size)
    drawn = np.array([row for epoch in range(4) for row in rows(order, epoch)])
    assert len(drawn) == 4 * epoch_size
    for number, (grid, _) in enumerate(parts):
        own = drawn[(drawn >= order.offsets[number]) & (drawn < order.offsets[number + 1])]
        for start in range(0, len(own), grid.rows):
            cycle = own[start : start + grid.rows]
            assert len(set(cycle)) == len(cycle)


@pytest.mark.parametrize("count", [100_000, 7_500_000])
def test_a_sorted_store_gives_mixed_batches_to_the_end(count):
    order = plain(Grid(count, 64, 128, 128, 16384))
    true_shuffle = np.sqrt(0.1 * 0.9 / 256)
    for start in (0, count // 2, count - 100 * 256):
        classes = np.array(rows(order, 0, [(start, start + 100 * 256)])).reshape(100, 256) * 10 // count
        shares = np.stack([(classes == label).mean(axis=1) for label in range(10)])
        assert np.sqrt(np.mean((shares - 0.1) ** 2)) < 1.3 * true_shuffle


def test_a_subset_at_one_end_of_a_store_is_mixed_as_well():
    order = RowOrder([Grid(7_500_000, 64, 128, 128, 16384)], [Component(0, np.arange(100_000))], shuffle=True, seed=0)
    assert len({row // 1000 for row in rows(order, 0, [(0, 1024)])}) > 80


def test_every_row_is_as_likely_to_come_early_as_late():
    order = plain(Grid(960, 4, 4, 8, 64))
    places = np.mean([np.argsort(rows(order, epoch)) for epoch in range(200)], axis=0)
    assert np.abs(places - 479.5).max() < 5 * 960 / np.sqrt(12 * 200)


def test_the_order_is_that_of_earlier_releases():
    order = RowOrder(
        [Grid(5000, 8, 4, 6, 128)] * 2, [Component(0, None, 3), Component(1, np.arange(7), 1)], shuffle=True, seed=5
    )
    assert permutation(8, 1).tolist() == [2, 4, 6, 3, 0, 1, 7, 5]
    assert digest(rows(order, 2)) == "d5dff7697e6b29d7326942b77bec2be7"
