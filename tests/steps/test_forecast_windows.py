"""Windows with several targets and horizons, padding and lookback, against plain loops."""

import warnings

import numpy as np
import pandas as pd
import pytest
import zarr

import dz
from tests.steps.series import sensors, tiny_blocks
from tests.support import assert_same_batch, assert_same_store, everything


def by_loops(frame, size, stride, max_gap, horizons, pad, lookback):
    """For each split, its windows as (group, last time, values, mask, targets), by group and time."""
    found = {"train": [], "val": [], "test": []}
    for _, rows in frame.groupby("g" if lookback else ["g", "split"]):
        for _, run in rows.groupby((rows["t"].diff() > (max_gap or np.inf)).cumsum()):
            rows = [None] * (size - 1) * pad + list(run.itertuples())
            for start in range(0, len(rows) - size - max(horizons) + 1, stride):
                inputs, labels = rows[start : start + size], [rows[start + size - 1 + ahead] for ahead in horizons]
                if len({label.split for label in labels}) == 1:
                    values, mask = [row.x if row else 0 for row in inputs], [row is not None for row in inputs]
                    window = inputs[-1].g, inputs[-1].t, values, mask, [[label.x, label.n] for label in labels]
                    found[labels[0].split].append(window)
    return found


def as_tuples(dataset):
    batch = everything(dataset)
    batch.setdefault("window_mask", np.ones(batch["x"].shape, bool))
    return list(zip(*(batch[name].tolist() for name in ("g", "t", "x", "window_mask", "target")), strict=True))


@pytest.mark.parametrize(
    ("size", "stride", "max_gap", "horizons", "pad", "lookback", "compact"),
    [
        (4, 1, None, [1, 2, 3], False, False, True),
        (5, 1, None, [1, 2], True, False, True),
        (20, 3, 30, [2, 0], True, False, False),
        (6, 1, None, [1, 2, 3], False, True, True),
        (5, 2, 30, [3, 2], False, True, False),
        (19, 3, None, [1, 4], True, True, True),
    ],
)
def test_builds_and_appends_equal_plain_loops(tmp_path, size, stride, max_gap, horizons, pad, lookback, compact):
    frame = sensors(size)[["g", "t", "x", "n"]]
    frame.loc[200::3, "g"] = "late"
    starts = {"val": frame["t"][70], "test": frame["t"][120]}
    splits = np.array(["train", "val", "test"])[np.searchsorted(list(starts.values()), frame["t"], "right")]
    options = {"stride": stride, "max_gap": max_gap, "horizon": horizons, "pad": pad, "lookback": lookback}
    held = {"train": [], "val": [], "test": []}
    for start, stop in [(0, 170), (170, 172), (172, 240)]:
        frame[start:stop].sample(frac=1, random_state=0).to_csv(tmp_path / f"{start}.csv", index=False)
        source = dz.read_csv(tmp_path / "*.csv").split_at("t", starts)
        with tiny_blocks(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(gave no window|horizon 0)")
            pipeline = source.window("x", size, by="g", order="t", target=["x", "n"], **options)
            store = pipeline.write(tmp_path / "store", mode="append", compact=compact, memory="30kB")
        expected = by_loops(frame.assign(split=splits)[:stop], size, stride, max_gap, horizons, pad, lookback)
        for name, windows in held.items():
            windows += [window for window in expected[name] if window not in windows]
            assert as_tuples(store[name]) == windows
    store.verify()


@pytest.mark.parametrize(
    ("target", "horizon", "expected", "names"),
    [
        ("a", 2, np.array(3, "i4"), None),
        ("a", [2], np.array([3], "i4"), None),
        ("a", range(1, 3), np.array([2, 3], "i4"), None),
        (["a"], 2, np.array([3], "i4"), ["a"]),
        (["b", "a"], 1, np.array([12, 2], "i8"), ["b", "a"]),
        (["a", "c"], np.array([1, 2]), np.array([[2, 0.5], [3, 0.75]]), ["a", "c"]),
    ],
)
def test_the_target_has_an_axis_for_each_sequence(build, target, horizon, expected, names):
    rows = dz.from_numpy({"a": np.arange(5, dtype="i4"), "b": np.arange(10, 15), "c": np.arange(5) / 4})
    store = build(rows.window("a", 2, target=target, horizon=horizon))
    np.testing.assert_array_equal(store["train"][0]["target"], expected, strict=True)
    assert store.fields["target"].names == names


@pytest.mark.parametrize("compact", [False, True])
def test_padding_is_zeros_in_one_hots_and_empty_in_text_wherever_it_is_read(build, compact, small_shards):
    frame = pd.DataFrame({"g": [2, 1, 2], "kind": ["a", "b", "b"], "name": ["u", "v", "w"], "x": [1.0, 2.0, 3.0]})
    rows = dz.from_pandas(frame).one_hot("kind").window(["kind", "name", "x"], 2, by="g", pad=True)
    store = build(rows.select(x=dz.features() - "name", name="name", mask="window_mask"), compact=compact)
    expected = {
        "x": np.array([[[0, 0, 0], [0, 1, 2]], [[0, 0, 0], [1, 0, 1]], [[1, 0, 1], [0, 1, 3]]], "f4"),
        "name": np.array([["", "v"], ["", "u"], ["u", "w"]], object),
        "mask": np.array([[False, True], [False, True], [True, True]]),
    }
    assert_same_batch(everything(store["train"]), expected)
    assert_same_batch(next(iter(store["train"].loader(3))), expected)
    assert_same_batch(store.preprocessor()(frame), expected)
    assert_same_batch(everything(build(dz.from_pandas(frame).apply(store.preprocessor()))["train"]), expected)


def test_a_horizon_of_zero_that_gives_the_label_away_is_warned_of(build):
    series = dz.from_numpy({"sold": np.arange(10), "state": np.arange(10) % 2})
    with pytest.warns(dz.DzWarning, match=r'horizon 0 .* the label "sold" is among the inputs.*range\(1, 25\)'):
        build(series.window("sold", 3, target="sold", horizon=range(2)))
    assert build(series.window("sold", 3, target="sold", horizon=range(1, 3)))["train"][0]["target"].tolist() == [3, 4]
    assert build(series.window("sold", 3, target="state", horizon=0))["train"][1]["target"] == 1


def test_blocks_shards_and_workers_change_no_padded_window_that_looks_back(build, client, request):
    source = dz.from_pandas(sensors(1, 1500, 40)).split_at("t", {"val": 4000})
    pipeline = source.window(["x", "t"], 30, by="g", order="t", target="n", horizon=[0], pad=True, lookback=True)
    plain = build(pipeline)
    assert sum(map(len, plain.values())) == 1500
    request.getfixturevalue("small_shards")
    with tiny_blocks():
        assert_same_store(build(pipeline, memory="100kB", compact=True, client=client), plain)


@pytest.mark.parametrize("compact", [False, True])
def test_the_hourly_series_gives_the_windows_of_the_papers(public, build, compact, tmp_path):
    frame = pd.read_csv(public / "ett" / "ETTh1.csv", parse_dates=["date"])
    names, values = list(frame.columns[1:]), frame.drop(columns="date").to_numpy()
    store = build(
        dz.read_csv(public / "ett" / "ETTh1.csv")
        .split_at("date", {"val": frame["date"][8640], "test": frame["date"][8640 + 2880]})
        .standardize(dz.numeric())
        .window(dz.numeric(), 96, order="date", target=names, horizon=range(1, 25), lookback=True)
        .select(x=dz.numeric(), y="target"),
        compact=compact,
    )
    assert (len(store["train"]), len(store["val"])) == (8521, 2857)
    scaled = (values - values[:8640].mean(0)) / values[:8640].std(0)
    spans = np.lib.stride_tricks.sliding_window_view(scaled[8640 - 96 : 8640 + 2880], 120, axis=0).transpose(0, 2, 1)
    batch = everything(store["val"])
    np.testing.assert_allclose(batch["x"], spans[:, :96], atol=1e-6)
    np.testing.assert_allclose(batch["y"], spans[:, 96:], atol=1e-9)
    np.testing.assert_allclose(store.preprocessor().inverse("y", batch["y"][0]), values[8640:8664], atol=1e-9)
    assert list(store.preprocessor()(frame[:96])) == ["x"]
    if compact:
        assert zarr.open_array(tmp_path / "store-0.zarr/val/OT").shape[0] < 2880 + 120


def test_imputed_labels_are_counted_for_each_column(build):
    rows = dz.from_numpy({"a": [0, 1, np.nan, 3, 4], "b": [0, 1, 2, 3, np.nan]}).impute(["a", "b"])
    with pytest.warns(dz.DzWarning) as caught:
        build(rows.window("a", 1, target=["a", "b"], horizon=[1, 2]))
    told = [str(warning.message).partition(", but")[0] for warning in caught]
    assert told == [f'window: {count} of 6 labels are not real values of "{name}"' for count, name in ("2a", "1b")]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda p: p.window("x", 2, order="t", lookback=True), "needs split_at"),
        (lambda p: p.split_at("n", {"val": 5}).window("x", 2, order="t", lookback=True), "would leak"),
        (lambda p: p.rename({"n": "window_mask"}).window("x", 2, pad=True), '"window_mask" already'),
        (lambda p: p.window("x", 2, target=["x", "c"]), '"c" is text'),
    ],
)
def test_a_window_that_cannot_be_right_raises(build, steps, message):
    with pytest.raises(dz.StepError, match=message):
        build(steps(dz.from_pandas(sensors(0))))


@pytest.mark.parametrize(
    "options",
    [
        *({"target": target} for target in ([], ["x", "x"], [1], 1)),
        *({"target": "x", "horizon": horizon} for horizon in ([], [1, -1], [1.5], "1", range(10**12))),
        {"horizon": [1, 2]},
        {"pad": 0},
        {"lookback": "yes"},
    ],
    ids=str,
)
def test_a_bad_argument_raises_at_once(options):
    with pytest.raises(dz.ArgumentError):
        dz.from_numpy({"x": [1.0]}).window("x", 2, **options)


def folders(root, key, values):
    for number, value in enumerate(values):
        (root / f"{key}={value}").mkdir()
        (root / f"{key}={value}" / "part.csv").write_text(f"x,y\n{number},0\n")
    return dz.read_csv(root / f"{key}=*" / "part.csv")


def test_dates_from_folders_order_a_series_and_split_it_once_they_are_cast(tmp_path, build):
    source = folders(tmp_path, "day", ["2024-01-09", "2024-01-10", "2024-01-11", "2024-01-13"])
    assert source.window("x", 3, order="day").head()["x"].tolist() == [[0, 1, 2], [1, 2, 3]]
    for needs_times in (
        source.split_at("day", {"val": "2024-01-11"}),
        source.window("x", 2, order="day", max_gap="1d"),
    ):
        with pytest.raises(dz.StepError, match=r'cast\("day", "datetime"\)'):
            build(needs_times)
    split = source.cast("day", "datetime").split_at("day", {"val": "2024-01-11"})
    store = build(split.window("x", 2, order="day", max_gap="1d", lookback=True))
    assert [everything(dataset)["x"].tolist() for dataset in store.values()] == [[[0, 1]], [[1, 2]]]


def test_numbers_from_folders_that_would_sort_wrongly_as_text_raise(tmp_path, build):
    source = folders(tmp_path, "hour", [8, 9, 10])
    with pytest.raises(dz.StepError, match=r'"8" does not sort.*cast\("hour", "int64"\)'):
        build(source.lag("x", 1, order="hour"))
    assert source.cast("hour", "int64").lag("x", 1, order="hour").head()["x_lag1"][1:].tolist() == [0, 1]


@pytest.mark.parametrize("days", [["2024-1-9", "2024-1-10"], ["31.01.2024", "01.02.2024"]])
def test_dates_from_folders_that_would_sort_wrongly_as_text_raise(tmp_path, build, days):
    with pytest.raises(dz.StepError, match="does not sort where it belongs"):
        build(folders(tmp_path, "day", days).lag("x", 1, order="day"))
