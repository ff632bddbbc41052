"""lag, rolling and forward impute, against pandas."""

import pickle

import numpy as np
import pandas as pd
import pytest

import dz
from dz.execute import series
from dz.execute.shuffle import Exchange
from tests.steps.series import sensors, tiny_blocks
from tests.support import assert_same_batch, assert_same_store, everything

KEYS = {"by": "g", "order": "t"}


def features(pipeline, keys=KEYS):
    return (
        pipeline.impute(["v", "c"], "forward", **keys)
        .lag(["v", "n", "c"], [1, 5], **keys)
        .rolling("v_lag1", 7, **keys)
        .rolling("x", 20, "std", **keys)
    )


def features_by_pandas(frame):
    """In the order of the frame, which is that of `t`."""
    frame = frame.assign(c=frame["c"].where(frame["c"] != ""))
    frame[["v", "c"]] = frame.groupby("g")[["v", "c"]].ffill()
    for name in ("v", "n", "c"):
        for steps in (1, 5):
            frame[f"{name}_lag{steps}"] = frame.groupby("g")[name].shift(steps)
    frame["v_lag1_mean7"] = frame.groupby("g")["v_lag1"].transform(lambda values: values.rolling(7).mean())
    frame["x_std20"] = frame.groupby("g")["x"].transform(lambda values: values.rolling(20).std())
    return frame.fillna(dict.fromkeys(["c", "c_lag1", "c_lag5"], ""))


def assert_equals_frame(batch, frame):
    assert list(batch) == list(frame)
    for name, values in batch.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, frame[name], rtol=1e-9, atol=1e-9, err_msg=name)
        else:
            assert values.tolist() == frame[name].tolist(), name


def by_group(frame):
    return frame.sort_values(["g", "t"])


@pytest.mark.parametrize(("seed", "split"), [(0, False), (1, True), (2, True)])
def test_builds_and_appends_equal_pandas_and_go_on_across_splits(tmp_path, seed, split):
    frame = sensors(seed)
    expected, val_from, held = features_by_pandas(frame), frame["t"][100] if split else np.inf, []
    for number, rows in enumerate([slice(0, 150), slice(150, 152), slice(152, None)]):
        frame[rows].sample(frac=1, random_state=seed).to_csv(tmp_path / f"{number}.csv", index=False)
        source = dz.read_csv(tmp_path / "*.csv", types={"v": "float64", "c": "text"})
        with tiny_blocks():
            pipeline = features(source.split_at("t", {"val": val_from}) if split else source)
            store = pipeline.write(tmp_path / "store", mode="append", memory="30kB")
        held.append(by_group(expected[rows]))
        so_far = pd.concat(held)
        for name, dataset in store.items():
            assert_equals_frame(everything(dataset), so_far[(so_far["t"] >= val_from) == (name == "val")])
    store.verify()


@pytest.mark.parametrize("stat", ["mean", "sum", "min", "max", "std"])
def test_every_statistic_equals_pandas_at_every_size(stat):
    frame = sensors(3, groups=2).assign(v=lambda frame: frame["x"].where(frame.index % 50 != 49))
    pipeline, sizes = dz.from_pandas(frame), [1, 2, 3, 6, 8, 13, 500]
    for size in sizes:
        pipeline = pipeline.rolling(["v", "n"], size, stat, **KEYS)
    batch = pipeline.head(len(frame))
    for size in sizes:
        expected = getattr(frame.groupby("g")[["v", "n"]].rolling(size), stat)()
        for name in ("v", "n"):
            np.testing.assert_allclose(batch[f"{name}_{stat}{size}"], expected[name], rtol=1e-7, atol=1e-7)


def test_a_huge_value_leaves_no_trace_once_it_is_out_of_the_run():
    rows = dz.from_numpy({"x": [1e17, np.inf, 1, 2, 3, 4]}).rolling("x", 3, "sum").rolling("x", 3, "std")
    assert (rows.head(6)["x_sum3"][4:].tolist(), rows.head(6)["x_std3"][4:].tolist()) == ([6, 9], [1, 1])


def test_a_sum_of_small_integers_is_exact():
    counts = pd.Series(np.full(600, 32_767, np.int16))
    sums = dz.from_numpy({"n": counts.to_numpy()}).rolling("n", 599, "sum").head(600)["n_sum599"]
    np.testing.assert_array_equal(sums, counts.rolling(599).sum())


def test_blocks_shards_and_workers_change_no_bit(build, client, request):
    pipeline = features(dz.from_pandas(sensors(4, 1500)).split_at("t", {"val": 3000, "test": 4000}))
    plain = build(pipeline)
    request.getfixturevalue("small_shards")
    with tiny_blocks():
        assert_same_store(build(pipeline, memory="100kB", compact=True, client=client), plain)


def test_one_group_may_be_larger_than_memory_and_a_gap_longer_than_a_task(build, small_shards, monkeypatch):
    monkeypatch.setattr(series, "BLOCK_ROWS", 8192)
    values = np.arange(40_000.0)
    values[3:30_000] = np.nan
    frame = pd.DataFrame({"t": np.arange(len(values)), "v": values})
    keys = {"order": "t"}
    pipeline = dz.from_pandas(frame[::-1]).impute("v", "forward", **keys).lag("v", 17_000, **keys)
    batch = everything(build(pipeline.rolling("v", 20_000, "max", **keys), memory="400kB")["train"])
    filled = frame["v"].ffill()
    expected = frame.assign(v=filled, v_lag17000=filled.shift(17_000), v_max20000=filled.rolling(20_000).max())
    assert_equals_frame(batch, expected)


def test_changing_a_later_row_changes_nothing_before_it():
    def made(frame):
        rows = features(dz.from_pandas(frame).split_at("t", {"val": 10**6})).window(["v", "x"], 4, pad=True, **KEYS)
        return rows.head(len(frame))

    frame = sensors(5)
    changed = frame.copy()
    changed.loc[120:, ["x", "n", "v", "c"]] = [-7.0, 99, 55.0, "z"]
    before, after = made(frame), made(changed)
    earlier = before["t"] < frame["t"][120]
    assert_same_batch(*({name: values[earlier] for name, values in batch.items()} for batch in (before, after)))
    assert not np.array_equal(before["n_lag1"], after["n_lag1"], equal_nan=True)


@pytest.mark.parametrize("split", [False, True])
def test_steps_with_the_same_keys_sort_once(build, split, monkeypatch):
    sorts, sort = [], Exchange.sort
    monkeypatch.setattr(Exchange, "sort", lambda exchange, op: (sorts.append(op.step), sort(exchange, op)))
    source = dz.from_pandas(sensors(0))
    rows = features(source.split_at("t", {"val": 500}) if split else source).standardize("x")
    build(rows.window("x", 3, target="x", lookback=split, **KEYS))
    assert sorts == ["impute"]


def test_steps_with_other_keys_sort_again(build):
    frame = sensors(6)
    source = dz.from_pandas(frame).split_at("t", {"val": 500})
    store = build(source.lag("x", 1, **KEYS).lag("x", 2, by="n", order="t").lag("x", 3, order="t"))
    frame["x_lag1"], frame["x_lag2"] = frame.groupby("g")["x"].shift(1), frame.groupby("n")["x"].shift(2)
    assert_equals_frame(everything(store["val"]), frame.assign(x_lag3=frame["x"].shift(3)).query("t >= 500"))


def test_a_split_by_group_and_a_filter_may_stand_on_either_side(build):
    frame = sensors(7, groups=8)
    rows = dz.from_pandas(frame).lag("x", 1, **KEYS).split({"train": 0.5, "val": 0.5}, by="g")
    store = build(rows.filter(lambda batch: ~np.isnan(batch["x_lag1"])).rolling("x_lag1", 2, "sum", **KEYS))
    frame = frame.assign(x_lag1=frame.groupby("g")["x"].shift(1)).dropna(subset="x_lag1")
    frame["x_lag1_sum2"] = frame["x_lag1"] + frame.groupby("g")["x_lag1"].shift(1)
    for dataset in store.values():
        batch = everything(dataset)
        assert_equals_frame(batch, by_group(frame[frame["g"].isin(batch["g"])]))
    assert sum(map(len, store.values())) == len(frame)


@pytest.mark.parametrize(
    "steps",
    [
        lambda p: p.lag("x", 1, by="g", order="n"),
        lambda p: p.rolling("x", 2, by="g"),
        lambda p: p.impute("v", "forward", order="n"),
        lambda p: p.lag("x", 1, **KEYS).lag("x", 2, order="n"),
        lambda p: p.lag("x", 1, **KEYS).drop("t").rename({"n": "t"}),
        lambda p: p.lag("x", 1, **KEYS).select(x="x_lag1", t="n"),
        lambda p: p.lag("x", 1, **KEYS).map(lambda batch: {**batch, "t": -batch["t"]}),
    ],
)
def test_a_later_split_at_that_may_not_follow_the_order_raises_at_once(steps):
    with pytest.raises(dz.StepError, match=r"could leak into train\. Put split_at ahead of"):
        steps(dz.from_pandas(sensors(0))).split_at("t", {"val": 500})


def test_split_at_may_follow_on_the_order_and_must_come_first_on_a_column_that_rises_with_it(build):
    frame = sensors(0).assign(week=lambda frame: frame["t"] // 100)
    source, expected = dz.from_pandas(frame), by_group(frame.assign(x_lag1=frame.groupby("g")["x"].shift(1)))
    after = build(source.lag("x", 1, **KEYS).rename({"t": "time"}).split_at("time", {"val": 500}))
    assert_equals_frame(everything(after["val"]), expected.query("t >= 500").rename(columns={"t": "time"}))
    first = build(source.split_at("week", {"val": 5}).lag("x", 1, **KEYS))
    assert_equals_frame(everything(first["val"]), expected.query("t >= 500"))


def test_serving_gives_the_stored_values_in_the_order_of_its_input(build):
    frame = sensors(8)
    store = build(features(dz.from_pandas(frame)))
    serve, stored = pickle.loads(pickle.dumps(store.preprocessor())), everything(store["train"])
    order = np.random.default_rng(0).permutation(len(frame))
    assert_same_batch(serve(by_group(frame).iloc[order]), {name: values[order] for name, values in stored.items()})
    assert_same_batch(everything(build(dz.from_pandas(frame).apply(serve))["train"]), stored)


def test_serving_warns_of_too_little_history_and_needs_a_label_that_is_lagged(build):
    rows = dz.from_pandas(sensors(0)).target("x", "v").impute(["v", "c"], "forward", **KEYS).lag("x", 2, **KEYS)
    serve = build(rows.select(x="x_lag2", c="c", y="v")).preprocessor()
    given = {"g": ["a", "a", "a", "b"], "t": [1, 2, 3, 1], "x": [5, 6, None, 8], "c": ["u", "", "", "w"]}
    with pytest.warns(dz.DzWarning, match='lag: the last row of 1 of 2 groups of "g".*needs 3 rows'):
        batch = serve(given)
    assert (list(batch), batch["x"][2], batch["c"].tolist()) == (["x", "c"], 5, ["u", "u", "u", "w"])
    with pytest.warns(dz.DzWarning, match="impute: the last row of 1 of 1 groups"):
        serve({"g": ["a"] * 3, "t": [1, 2, 3], "x": [5, 6, 7], "c": [""] * 3})
    with pytest.raises(dz.StepError, match='no column "x"'):
        serve({name: values for name, values in given.items() if name != "x"})


def test_a_lag_of_a_label_is_a_feature_and_a_run_that_holds_the_label_is_not(build):
    rows = dz.from_numpy({"y": np.arange(9.0)}).target("y").standardize("y").lag("y", 1).rolling(["y", "y_lag1"], 2)
    store = build(rows.impute(dz.numeric(), "constant", value=0).select(x=dz.features(), y="y"))
    assert store.fields["x"].names == ["y_lag1", "y_lag1_mean2"]
    np.testing.assert_allclose(store.preprocessor().inverse("x", store["train"][8]["x"]), [7, 6.5], rtol=1e-6)


def test_times_arrays_and_one_hots_have_lags_too():
    times = np.array(["2026-01-01", "NaT", "2026-01-03"], "M8[D]")
    pairs = np.array([[1, np.nan], [np.nan, 2], [np.nan, np.nan]], "f4")
    rows = dz.from_numpy({"day": times, "pair": pairs, "kind": ["a", "b", "a"]}).one_hot("kind")
    batch = rows.impute(dz.features(), "forward").lag(dz.features(), 1).head()
    expected = {
        "day_lag1": np.array(["NaT", "2026-01-01", "2026-01-01"], "M8[D]"),
        "pair_lag1": np.array([[np.nan, np.nan], [1, np.nan], [1, 2]], "f4"),
        "kind_lag1": np.array([[np.nan, np.nan], [1, 0], [0, 1]], "f4"),
    }
    assert_same_batch({name: batch[name] for name in expected}, expected)


def test_an_append_keeps_lists_that_pass_through(tmp_path):
    for times in ([2, 1], [4, 3]):
        lists = dz.Ragged.from_rows([np.arange(time) for time in times])
        rows = dz.from_numpy({"t": times, "items": lists}).lag("t", 1, order="t")
        batch = everything(rows.write(tmp_path / "store", mode="append")["train"])
    assert (batch["items"].lengths.tolist(), batch["t_lag1"][1:].tolist()) == ([1, 2, 3, 4], [1, 2, 3])


def test_an_append_keeps_its_rows_when_there_is_nothing_to_fill(tmp_path):
    for values in ([1, 2], [3]):
        store = dz.from_numpy({"n": values}).impute("n", "forward").write(tmp_path / "store", mode="append")
    assert everything(store["train"])["n"].tolist() == [1, 2, 3]


def test_an_appended_row_that_is_too_early_raises(tmp_path):
    dz.from_numpy({"t": [1, 5]}).lag("t", 1, order="t").write(tmp_path / "store")
    with pytest.raises(dz.StepError, match="lag: a new row comes before rows that the store holds"):
        dz.from_numpy({"t": [3, 9]}).lag("t", 1, order="t").write(tmp_path / "store", mode="append")


def test_labels_that_were_filled_forward_are_counted_in_a_warning(build):
    rows = dz.from_numpy({"t": [4, 3, 2, 1, 0], "v": [4, np.nan, 2, np.nan, np.nan]}).impute("v", "forward", order="t")
    with pytest.warns(dz.DzWarning, match='2 of 4 labels are not real values of "v"'):
        build(rows.lag("t", 1, order="t").impute("v").window("v", 1, order="t", target="v"))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda p: p.split({"train": 0.5, "val": 0.5}).lag("x", 1, by="g"), "lag needs a split by its own group"),
        (lambda p: p.rolling("x", 2, by="g").split({"train": 0.5, "val": 0.5}), "rolling needs a split by its own"),
        (lambda p: p.shuffle().impute("v", "forward"), "impute comes after shuffle"),
        (lambda p: p.split_at("n", {"val": 5}).lag("x", 1, **KEYS), "a row of an earlier split comes after"),
        (lambda p: p.split_at("n", {"val": 5}).lag("x", 1, by="g"), "a row of an earlier split comes after"),
        (lambda p: p.lag("x", 1).lag("x", [2, 1]), 'there is a column "x_lag1" already'),
        (lambda p: p.lag("x", 1, by="c"), '"c" has a missing value'),
        (lambda p: p.rolling("c", 2), "which rolling does not take"),
        (lambda p: p.lag(dz.temporal(), 1), "no column matches"),
        (lambda p: p.map(lambda batch: {"id": batch["n"] + 2**60}).lag("id", 1), r"beyond 2\*\*53"),
        (lambda p: p.map(lambda batch: {"id": batch["n"] + 2**60}).rolling("id", 2, "max"), r"rolling: .* 2\*\*53"),
        (lambda p: p.map(lambda batch: {"x": np.roll(batch["x"], 1)}), "use window, lag or rolling"),
    ],
)
def test_what_would_leak_or_be_wrong_raises(build, steps, message):
    with pytest.raises(dz.StepError, match=message):
        build(steps(dz.from_pandas(sensors(0))))


@pytest.mark.parametrize(
    "steps",
    [
        *(lambda p, steps=steps: p.lag("x", steps) for steps in (0, -1, [], 1.5, "1", None, True, range(1, 10**12))),
        lambda p: p.lag("x", 1, order=["t"]),
        lambda p: p.lag("x", 1, by=3),
        lambda p: p.rolling("x", 0),
        lambda p: p.rolling("x", 10**9),
        lambda p: p.rolling("x", 2, "median"),
        lambda p: p.impute("x", by="g"),
        lambda p: p.impute("x", "forward", value=0),
    ],
)
def test_a_bad_argument_raises_at_once(steps):
    with pytest.raises(dz.ArgumentError):
        steps(dz.from_numpy({"x": [1.0]}))
