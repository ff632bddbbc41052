import pickle

import numpy as np
import pandas as pd
import pytest

import dz
from dz.steps import group_scaling
from tests.steps.series import sensors
from tests.support import assert_same_batch, assert_same_store, everything


def by_pandas(frame, train, name, by):
    """Groups with no values in `train` take the statistics of all."""
    found = (
        train.groupby(by)[name]
        .agg(mean="mean", scale=lambda values: round(values.std(ddof=0), 12))
        .replace({"scale": {0: 1}})
    )
    terms = frame.join(found, on=by).fillna({"mean": train[name].mean(), "scale": train[name].std(ddof=0)})
    return ((frame[name] - terms["mean"]) / terms["scale"]).to_numpy()


@pytest.mark.parametrize("by", ["g", ["g", "n"]])
def test_each_group_is_fitted_on_train_alone_and_inverse_undoes_it(build, by):
    frame = sensors(0, groups=6).drop(columns="c")
    frame.loc[200::2, "g"] = "unseen"
    frame.loc[frame["g"] == "s1", "x"] = 0.1
    frame.loc[:199, "v"] = frame["v"].where(frame["g"] != "s2")
    store = build(dz.from_pandas(frame).split_at("t", {"val": frame["t"][200]}).standardize(["x", "v"], by=by))
    serve = pickle.loads(pickle.dumps(store.preprocessor()))
    for name, rows in {"train": frame[:200], "val": frame[200:]}.items():
        batch = everything(store[name])
        assert_same_batch(serve(rows), batch)
        for column in ("x", "v"):
            np.testing.assert_allclose(batch[column], by_pandas(rows, frame[:200], column, by), atol=1e-9)
            keys = batch["g"] if by == "g" else rows
            np.testing.assert_allclose(serve.inverse(column, batch[column], by=keys), rows[column], atol=1e-9)


def test_many_groups_over_many_tables_are_the_same_at_any_block_size_and_in_an_append(tmp_path, build):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"user": rng.integers(0, 20_000, 100_000), "x": 1e9 + rng.integers(0, 99, 100_000) / 4})
    frame.to_csv(tmp_path / "1.csv", index=False)
    pipelines = [
        dz.read_csv(tmp_path / "*.csv", block_size=size).standardize("x", by="user") for size in (10**7, 10**5)
    ]
    assert_same_store(pipelines[0].write(tmp_path / "store"), build(pipelines[1]))
    later = frame[:50].assign(x=1e9)
    later.to_csv(tmp_path / "2.csv", index=False)
    groups, both = frame.groupby("user")["x"], pd.concat([frame, later])
    expected = (both["x"] - both["user"].map(groups.mean())) / both["user"].map(groups.std(ddof=0).replace(0, 1))
    store = pipelines[0].write(tmp_path / "store", mode="append")
    np.testing.assert_allclose(everything(store["train"])["x"], expected, atol=1e-5)


@pytest.mark.parametrize(("channel_axis", "axes"), [(None, (0, 1, 2)), (0, (0, 2)), (-1, (0, 1))])
def test_arrays_have_statistics_for_each_group_and_channel(build, channel_axis, axes):
    values, keys = np.random.default_rng(0).normal(5, 2, (30, 3, 4)).astype("f4"), np.arange(30) % 3
    store = build(dz.from_numpy({"x": values, "key": keys}).standardize("x", by="key", channel_axis=channel_axis))
    scaled = everything(store["train"])["x"]
    own = values[keys == 1]
    expected = (own - own.mean(axes, keepdims=True)) / own.std(axes, keepdims=True)
    np.testing.assert_allclose(scaled[keys == 1], expected, atol=1e-5, strict=True)
    np.testing.assert_allclose(store.preprocessor().inverse("x", scaled, by=keys), values, atol=1e-5)


def test_inverse_undoes_the_targets_of_windows_and_says_what_it_lacks(build):
    frame = sensors(1)[["g", "x", "n"]]
    rows = dz.from_pandas(frame).standardize(dz.numeric(), by="g")
    store = build(rows.window("x", 3, by="g", target=["x", "n"], horizon=[1, 2]), compact=True)
    batch, serve = store["train"][:2], store.preprocessor()
    own = frame.query("g == 's0'")[["x", "n"]].to_numpy()
    for keys in (batch["g"], "s0", ["s0", "s0"], batch):
        np.testing.assert_allclose(serve.inverse("target", batch["target"], by=keys), [own[3:5], own[4:6]])
    for keys, message in [(None, "by=keys"), (["s0"] * 3, "one key for each row"), ({"h": 1}, 'each of "g"')]:
        with pytest.raises(dz.ArgumentError, match=message):
            serve.inverse("target", batch["target"], by=keys)


def test_codes_in_place_of_keys_give_a_warning_whose_way_out_works(build):
    rows = dz.from_numpy({"shop": [70, 70, 90, 90], "x": [1.0, 3.0, 10.0, 30.0]})
    store = build(rows.standardize("x", by="shop").encode("shop"))
    batch, serve = everything(store["train"]), store.preprocessor()
    with pytest.warns(dz.DzWarning, match="4 of 4 keys are no groups"):
        serve.inverse("x", batch["x"], by=batch["shop"])
    assert serve.inverse("x", batch["x"], by=serve.inverse("shop", batch["shop"])).tolist() == [1, 3, 10, 30]


def test_a_missing_key_gets_the_statistics_of_all():
    rows = dz.from_numpy({"shop": ["a", "a", "", ""], "x": [-1.0, 1.0, -7.0, 7.0]}).standardize("x", by="shop")
    assert rows.head()["x"].tolist() == [-1, 1, -1.4, 1.4]


def test_what_cannot_be_fitted_raises(monkeypatch):
    rows = dz.from_numpy({"key": [1, 2, 3], "x": [1.0, np.inf, 3.0], "y": [1, 2, 3]})
    for cols, message in [("x", "holds infinity"), ("key", "is the group")]:
        with pytest.raises(dz.StepError, match=message):
            rows.standardize(cols, by="key").head()
    monkeypatch.setattr(group_scaling, "MAX_GROUP_STATISTICS", 2)
    with pytest.raises(dz.StepError, match="more than 2 means"):
        rows.standardize("y", by="key").head()
