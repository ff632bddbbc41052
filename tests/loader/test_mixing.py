"""`balance` and `dz.mix`."""

from collections import Counter

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError
from tests.loader.stores import checked_ids, ids, numbered, source, table
from tests.support import assert_same_batch, everything


@pytest.fixture
def skewed(small, build):
    """One row in fifty is a fraud."""
    columns = source(3000)
    kind = np.where(columns["id"] % 50 == 7, "fraud", "fine")
    columns |= {"kind": kind, "code": kind, "hot": kind, "ratio": columns["id"] / 7}
    return build(dz.from_numpy(columns).encode("code").one_hot("hot"))["train"]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("memory", ["160kB", "512MB"])
def test_balance_meets_equal_shares_in_every_batch_of_every_rank(skewed, shuffle, memory):
    for rank in range(2):
        batches = list(skewed.loader(20, shuffle=shuffle, balance="kind", rank=rank, world_size=2, memory=memory))
        assert len(checked_ids(batches)) == 1500
        assert {int((batch["kind"] == "fraud").sum()) for batch in batches} == {10}


def test_each_class_runs_through_its_rows_across_epochs(skewed):
    loader = skewed.loader(64, shuffle=True, balance="code", epoch_size=1470)
    counts = Counter(number for _ in range(4) for number in checked_ids(loader))
    assert counts == {number: 49 if number % 50 == 7 else 1 for number in range(3000)}


def test_a_rare_class_is_not_read_again_for_each_of_its_cycles(skewed):
    loader = skewed.loader(64, shuffle=True, balance="code")
    list(loader)
    assert loader.stats.bytes < 2.5 * sum(record.nbytes for record in skewed._reader.split.arrays)


@pytest.mark.parametrize(
    "balance",
    [
        ("kind", {"fraud": 1, "fine": 3}),
        ("code", {1: 0.25, 0: 0.75}),
        ("code", {"fraud": 1, "fine": 3}),
        ("hot", {1: 1, 0: 3}),
    ],
)
def test_classes_are_weighted_by_value_code_or_category(skewed, balance):
    loader = skewed.loader(40, shuffle=True, balance=balance, fields=["id"])
    assert {int((batch["id"] % 50 == 7).sum()) for batch in loader} == {10}


def test_a_class_of_weight_zero_is_left_out(skewed):
    assert sorted(ids(skewed.loader(8, balance=("kind", {"fraud": 1, "fine": 0})))) == list(range(7, 3000, 50))


@pytest.mark.parametrize(
    ("balance", "message"),
    [
        (("kind", {"fraud": 1}), 'no weight for the class "fine"'),
        (("kind", {"fraud": 1, "fine": 1, "odd": 1}), "odd"),
        (("kind", {"fraud": -1, "fine": 1}), "0 or more"),
        (("kind", {"fraud": 0, "fine": 0}), "no row to draw"),
        ("ratio", "not a class"),
    ],
)
def test_bad_classes_are_refused(skewed, balance, message):
    with pytest.raises(ArgumentError, match=message):
        skewed.loader(8, balance=balance)


def test_balance_works_on_a_sorted_store_and_a_subset(small, build):
    columns = {**source(3000), "label": np.arange(3000) ** 2 // 900_000}
    subset = build(dz.from_numpy(columns))["train"].subset(columns["id"] % 2 == 0)
    batches = list(subset.loader(50, shuffle=True, balance="label"))
    assert all(number % 2 == 0 for number in checked_ids(batches))
    assert all(np.bincount(batch["label"]).tolist() == [5] * 10 for batch in batches)


def test_a_mix_meets_its_weights_in_every_batch(numbers, tmp_path):
    mixed = dz.mix([numbers, numbered(tmp_path / "b", 199, 5000)], weights=[3, 1])
    batches = list(mixed.loader(16, shuffle=True))
    assert len(checked_ids(batches)) == len(mixed) == 3200
    assert {int((batch["id"] >= 5000).sum()) for batch in batches} == {4}
    assert "75.0% from 3,001 rows" in repr(mixed)


def test_a_mix_can_be_balanced_within_each_dataset(numbers):
    halves = numbers.subset(range(1000)), numbers.subset(range(1000, 3001))
    for batch in dz.mix(halves, [2, 1]).loader(18, shuffle=True, balance="y", epoch_size=900):
        assert np.bincount(batch["y"] + 3 * (batch["id"] >= 1000)).tolist() == [4, 4, 4, 2, 2, 2]


def test_dense_and_compact_stores_mix(small, build):
    dense, compact = (build(table(800), compact=compact)["train"] for compact in (False, True))
    expected = everything(dense)
    for batch in dz.mix([dense, compact]).loader(70, shuffle=True):
        assert_same_batch(batch, {name: values[batch["id"]] for name, values in expected.items()})


def test_fields_that_mean_different_things_do_not_mix(build):
    def coded(*kinds, **more):
        return build(dz.from_numpy({"kind": np.array(kinds), "n": np.arange(2), **more}).encode("kind"))["train"]

    ours = coded("cat", "dog")
    with pytest.raises(ArgumentError, match=r'"kind" has other columns or categories.*apply'):
        dz.mix([ours, coded("ant", "cat")]).loader(2)
    with pytest.raises(ArgumentError, match=r'"n" is int64.*float64'):
        dz.mix([ours, coded("cat", "dog", n=np.zeros(2))]).loader(2)
    extra = dz.mix([ours, coded("cat", "dog", more=np.zeros(2))])
    with pytest.raises(ArgumentError, match='"more"'):
        extra.loader(2)
    assert len(list(extra.loader(2, fields=["kind"]))) == 2


def test_a_bad_mix_is_refused(numbers):
    for arguments in [
        (numbers,),
        ([],),
        ([numbers], [1, 2]),
        ([numbers], [0]),
        ([numbers], [np.nan]),
        ([numbers.subset([])],),
    ]:
        with pytest.raises(ArgumentError, match="mix"):
            dz.mix(*arguments)
