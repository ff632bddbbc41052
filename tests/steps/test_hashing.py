"""split, shuffle and hash_encode, whose oracles are their promises."""

import numpy as np
import pytest
from scipy import stats

import dz
from dz.execute import shuffle
from tests.support import everything

HALVES = {"train": 0.5, "val": 0.5}


def ids(store, name="id"):
    return {split: everything(dataset)[name].tolist() for split, dataset in store.items()}


def test_a_split_keeps_every_row_once_in_order_and_in_its_shares(build):
    source = dz.from_numpy({"id": np.arange(60_000)})
    found = ids(build(source.split({"train": 0.7, "val": 0.2, "test": 0.1})))
    assert sorted(row for rows in found.values() for row in rows) == list(range(60_000))
    assert all(rows == sorted(rows) for rows in found.values())
    assert [len(rows) / 60_000 for rows in found.values()] == pytest.approx([0.7, 0.2, 0.1], abs=0.01)
    assert ids(build(source.split(HALVES, seed=1))) != ids(build(source.split(HALVES)))


def test_large_rows_are_split_too(build, small_shards):
    x = np.repeat(np.arange(150, dtype="f4")[:, None], 9000, 1)
    store = build(dz.from_numpy({"x": x, "id": np.arange(150)}).split(HALVES))
    assert ids(store) == ids(build(dz.from_numpy({"id": np.arange(150)}).split(HALVES)))
    assert all(np.array_equal(batch["x"], x[batch["id"]]) for batch in map(everything, store.values()))


def test_a_group_stays_together_whatever_type_its_key_has(build):
    users = np.arange(2000) % 400 - 50
    spellings = [users, users.astype("i2"), users.astype(float), users.astype(str), users.astype(float).astype(str)]
    found = [ids(build(dz.from_numpy({"u": u, "id": users}).split(HALVES, by="u"))) for u in spellings]
    assert all(each == found[0] for each in found)
    assert not set(found[0]["train"]) & set(found[0]["val"])


def test_a_rows_split_depends_on_its_files_name_and_not_on_other_files_or_the_folder(tmp_path, build):
    for folder, names in {"one": "ab", "two": "b"}.items():
        (tmp_path / folder).mkdir()
        for name in names:
            np.save(tmp_path / folder / name, np.arange(100) + 100 * (name == "b"))
    both, alone = (ids(build(dz.read_npy(tmp_path / f / "*.npy").split(HALVES)), "x") for f in ("one", "two"))
    assert [row for row in both["val"] if row >= 100] == alone["val"]
    assert [row + 100 for row in both["val"] if row < 100] != alone["val"]


@pytest.mark.parametrize("key", [["a", ""], [1.0, np.nan]])
def test_a_missing_key_raises(build, key):
    with pytest.raises(dz.StepError, match=r'"u" has a missing value.*row 1 '):
        build(dz.from_numpy({"u": np.array(key)}).split(HALVES, by="u"))


def test_an_empty_split_raises(build):
    with pytest.raises(dz.StepError, match="has no rows"):
        build(dz.from_numpy({"u": np.zeros(50)}).split(HALVES, by="u"))


def test_split_at_is_inclusive_and_takes_naive_times_as_utc(build):
    hours = np.datetime64("2026-01-11T22", "s") + np.arange(6) * np.timedelta64(1, "h")
    source = dz.from_numpy({"t": hours, "id": np.arange(6)})
    store = build(source.split_at("t", {"test": "2026-01-12T04:00+02:00", "val": "2026-01-12"}))
    assert ids(store) == {"train": [0, 1], "val": [2, 3], "test": [4, 5]}


def test_a_shuffle_is_uniform_and_the_same_through_any_number_of_levels(build, monkeypatch):
    rows = np.arange(20_000)
    pipeline = dz.from_numpy({"id": rows, "text": rows.astype(str)}).shuffle(seed=1)
    order = np.array(ids(build(pipeline))["train"])
    assert np.array_equal(np.sort(order), rows)
    for a, b in [(rows, order), (order[1:], order[:-1])]:
        assert stats.chi2_contingency(np.histogram2d(a, b, 20)[0]).pvalue > 0.001
    monkeypatch.setattr(shuffle, "FAN_OUT", 3)
    deep = everything(build(pipeline, memory="500kB")["train"])
    assert np.array_equal(deep["id"], order)
    assert deep["text"].tolist() == order.astype(str).tolist()
    assert ids(build(pipeline.shuffle(seed=2)))["train"] != order.tolist()


def test_hash_codes_are_even_and_agree_between_spellings(build):
    numbers = np.arange(8000)
    source = dz.from_numpy({"a": numbers, "b": numbers.astype(str), "c": np.char.add("user", numbers.astype(str))})
    found = everything(build(source.hash_encode(dz.features(), 16))["train"])
    assert np.array_equal(found["a"], found["b"])
    for codes in found.values():
        assert (codes.dtype, codes.min(), codes.max()) == (np.int64, 0, 15)
        assert stats.chisquare(np.bincount(codes)).pvalue > 0.001
