"""stratify, kfold and split_by."""

import numpy as np
import pandas as pd
import pytest

import dz
from dz.execute import stratify, tasks
from tests.support import assert_same_store, everything

SHARES = {"val": 0.15, "train": 0.7, "test": 0.15}


def class_counts(store):
    counts = {name: pd.Series(everything(rows)["y"]).value_counts(dropna=False) for name, rows in store.items()}
    return pd.DataFrame(counts).fillna(0)


def assert_within_one_row(counts, shares):
    for name, share in shares.items():
        assert (abs(counts[name] - share * counts.sum(axis=1)) < 1).all()


def labelled(labels):
    return dz.from_numpy({"id": np.arange(len(labels)), "y": labels})


@pytest.mark.parametrize("kind", ["int", "text", "float", "time"])
def test_each_class_is_divided_to_within_one_row_and_train_has_them_all(kind, build, monkeypatch):
    monkeypatch.setattr(tasks, "_LEAST_TASK_BYTES", 1)
    classes = np.random.default_rng(0).permutation(np.repeat(np.arange(42), [*range(1, 41), 1001, 5003]))
    labels = {
        "int": classes - 5,
        "text": np.array(["1", "1.0", "", *map(str, range(3, 42))])[classes],
        "float": np.where(classes == 20, np.nan, classes / 2),
        "time": np.datetime64("2026-01-01", "s") + classes,
    }[kind]
    store = build(labelled(labels).split(SHARES, stratify="y"))
    counts = class_counts(store)
    assert len(counts) == 42
    assert (counts["train"] > 0).all()
    assert_within_one_row(counts, SHARES)
    assert sorted(np.concatenate([everything(rows)["id"] for rows in store.values()])) == list(range(len(labels)))


def test_many_small_classes_do_not_all_round_the_same_way(build):
    store = build(labelled(np.arange(3000) % 1000).split({"train": 0.9, "val": 0.1}, stratify="y"))
    assert abs(len(store["val"]) - 300) <= 3


def test_a_stratified_split_is_random_within_a_class_and_follows_its_seed(build):
    rows = labelled(np.arange(4000) % 2)
    first, other = (build(rows.split({"train": 0.5, "val": 0.5}, stratify="y", seed=seed)) for seed in (0, 1))
    ids = everything(first["val"])["id"]
    assert 900 < (ids < 2000).sum() < 1100
    assert 900 < len(np.intersect1d(ids, everything(other["val"])["id"])) < 1100


def test_a_cut_outside_its_likely_range_is_found_by_a_wider_one(build, monkeypatch):
    pipeline = labelled(np.arange(5000) % 7).split(SHARES, stratify="y")
    expected = build(pipeline)
    monkeypatch.setattr(stratify, "DEVIATIONS", 0.1)
    assert_same_store(build(pipeline), expected)


@pytest.mark.parametrize("shares", [SHARES, {"train": 0.8, "val": 0.2}])
def test_appends_keep_the_totals_in_their_shares_and_move_no_old_row(shares, tmp_path):
    store = labelled(np.arange(500) % 3).split(shares, stratify="y").write(tmp_path / "s")
    old_ids = everything(store["val"])["id"]
    for rows in (333, 1, 2, 3, 5, 6, 7):
        store = labelled(np.arange(rows) % 4 + 1).split(shares, stratify="y").write(tmp_path / "s", mode="append")
        assert_within_one_row(class_counts(store), shares)
    np.testing.assert_array_equal(everything(store["val"])["id"][: len(old_ids)], old_ids)


def test_a_column_of_measurements_is_refused_as_classes(build, monkeypatch):
    pipeline = labelled(np.arange(100.0)).split(SHARES, stratify="y")
    with pytest.raises(dz.StepError, match=r"too small .* bucketize"):
        build(pipeline)
    monkeypatch.setattr(stratify, "MAX_CLASSES", 50)
    with pytest.raises(dz.StepError, match="more than 50 classes"):
        build(pipeline)


@pytest.mark.parametrize("by", [None, "y"])
def test_every_row_is_in_val_in_exactly_one_fold(by, build):
    stores = [build(labelled(np.arange(3000) % 300).kfold(3, fold, by=by, seed=2)) for fold in range(3)]
    assert sorted(np.concatenate([everything(store["val"])["id"] for store in stores])) == list(range(3000))
    for store in stores:
        train, val = everything(store["train"]), everything(store["val"])
        assert sorted([*train["id"], *val["id"]]) == list(range(3000))
        assert 750 < len(val["id"]) < 1250
        assert set(train["y"]).isdisjoint(val["y"]) == (by is not None)


@pytest.fixture
def published(tmp_path):
    (tmp_path / "in").mkdir()
    for name, values in {"train": [1, 3], "test": [100], "dev": [4, 5]}.items():
        pd.DataFrame({"a": values, "b": 7}).to_csv(tmp_path / f"in/{name}.csv", index=False)
    return dz.read_csv(f"{tmp_path}/in/{{split}}.csv").split_by("split").standardize("a")


def test_split_by_keeps_a_publishers_files_apart_and_fits_on_train(published, build):
    store = build(published)
    assert {name: everything(rows)["a"].tolist() for name, rows in store.items()} == {
        "train": [-1, 1],
        "dev": [2, 3],
        "test": [98],
    }
    assert list(store.fields) == ["a", "b"]
    assert published.head()["a"].tolist() == [-1, 1]
    assert store.preprocessor()({"a": 4, "b": 0})["a"].tolist() == [2]


def test_an_append_goes_to_the_splits_that_it_names_and_adds_none(tmp_path):
    def write(parts, mode):
        return labelled(parts).split_by("y").write(tmp_path / "s", mode=mode)

    write(["train", "val"], "create")
    assert [len(rows) for rows in write(["val", "val"], "append").values()] == [1, 3]
    with pytest.raises(dz.StepError, match=r'holds "test", but the store has .* row 1 '):
        write(["val", "test"], "append")


def test_steps_are_not_fitted_on_another_split_when_none_is_called_train(build):
    pipeline = labelled(["Test", "Train"]).split_by("y")
    assert list(build(pipeline)) == ["Test", "Train"]
    for later in (pipeline.standardize("id"), pipeline.augment(lambda row, copy, rng: row, 2)):
        with pytest.raises(dz.StepError, match='holds only "Test", "Train"'):
            build(later)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "is int64, but the names of splits are text"),
        (["train", ""], "missing value.* row 1 "),
        ([f"user{number}" for number in range(101)], "more than 100 distinct values"),
    ],
)
def test_split_by_refuses_a_column_that_does_not_name_splits(labels, message, build):
    with pytest.raises(dz.StepError, match=message):
        build(labelled(labels).split_by("y"))


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        (lambda p: p.kfold(1, 0), dz.ArgumentError, "folds"),
        (lambda p: p.kfold(5, 5), dz.ArgumentError, "4 at most"),
        (lambda p: p.split(SHARES, stratify=["y"]), dz.ArgumentError, "one column's name"),
        (lambda p: p.split(SHARES, stratify="y", by="id"), dz.ArgumentError, "one of the two"),
        (lambda p: p.split_by(["y"]), dz.ArgumentError, "must be text"),
        (lambda p: p.standardize("id").kfold(5, 0), dz.StepError, "Put kfold first"),
        (lambda p: p.standardize("id").split_by("y"), dz.StepError, "Put split_by first"),
        (lambda p: p.split_by("y").kfold(5, 0), dz.StepError, "split already"),
        (lambda p: p.flat_map(dict).kfold(5, 0), dz.StepError, "kfold without by"),
        (lambda p: p.kfold(5, 0).window("id", 2, by="y"), dz.StepError, r'kfold\(by="y"\)'),
        (lambda p: p.window("id", 2).split_by("y"), dz.StepError, "Put split_by first"),
    ],
)
def test_bad_arguments_and_orders_that_leak_are_refused_at_once(steps, error, message):
    with pytest.raises(error, match=message):
        steps(labelled(["a", "b"]))
