import datetime
import re
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dz
from dz.execute import series
from tests.support import assert_same_batch, everything


def in_memory(frame, size, stride, max_gap, horizon):
    """Each window as (group, values, last time, target), by plain loops."""
    found = []
    for group, rows in frame.sort_values(["g", "t"], kind="stable").groupby("g"):
        for _, run in rows.groupby((rows["t"].diff() > (max_gap or np.inf)).cumsum()):
            x, t = run["x"].tolist(), run["t"].tolist()
            for start in range(0, len(run) - size - horizon + 1, stride):
                found.append((group, x[start : start + size], t[start + size - 1], x[start + size - 1 + horizon]))
    return found


def as_tuples(dataset):
    batch = everything(dataset)
    return list(zip(*(batch[name].tolist() for name in ("g", "x", "t", "target")), strict=True))


def interleaved(seed, rows, groups):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"g": rng.integers(0, groups, rows).astype(str), "x": np.arange(rows, dtype=float)})
    frame["g"] = "id" + frame["g"]
    return frame.assign(t=pd.Series(rng.choice([1, 1, 1, 1, 1, 1, 1, 4], rows)).groupby(frame["g"]).cumsum())


@settings(max_examples=25)
@given(
    st.integers(0, 99), st.integers(1, 4), st.integers(1, 9), st.integers(1, 12), st.sampled_from([None, 2]),
    st.integers(0, 3), st.booleans(),
)  # fmt: skip
def test_windows_equal_the_in_memory_result_also_when_rows_are_appended(
    seed, groups, size, stride, gap, horizon, compact
):
    frame = interleaved(seed, 400, groups)
    options = {"stride": stride, "by": "g", "order": "t", "max_gap": gap, "target": "x", "horizon": horizon}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(series, "BLOCK_ROWS", 8),
    ):
        folder, held = Path(folder), []
        for number, stop in enumerate([300, 303, 400]):
            part = frame[:stop][[0, 300, 303][number] :]
            part.sample(frac=1, random_state=seed).to_csv(folder / f"{number}.csv", index=False)
            pipeline = dz.read_csv(folder / "*.csv").window("x", size, **options)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", dz.DzWarning)
                warnings.filterwarnings("ignore", "window: horizon 0")
                store = pipeline.write(folder / "store", mode="append", compact=compact, memory="30kB")
            new = [window for window in in_memory(frame[:stop], size, stride, gap, horizon) if window not in held]
            held += new
            assert as_tuples(store["train"]) == held
            left_out = set(part["g"]) - {window[0] for window in new}
            told = [re.search(r"(\d+) of (\d+) groups", str(each.message)).groups() for each in caught]
            assert told == ([(str(len(left_out)), str(part["g"].nunique()))] if left_out else [])
        store.verify()


def test_windows_cross_blocks_and_shards_and_may_be_longer_than_either(build, small_shards, monkeypatch):
    monkeypatch.setattr(series, "BLOCK_ROWS", 16_384)
    x = np.arange(40_000, dtype="f4")
    for compact in (False, True):
        dataset = build(dz.from_numpy({"x": x}).window("x", 17_000, stride=1500), compact=compact)["train"]
        assert_same_batch(everything(dataset), {"x": np.lib.stride_tricks.sliding_window_view(x, 17_000)[::1500]})


def test_rows_without_an_order_keep_theirs_within_each_group(build):
    frame = interleaved(0, 3000, 3)
    store = build(dz.from_pandas(frame).window("x", 4, by="g", target="x"), memory="40kB")
    assert as_tuples(store["train"]) == in_memory(frame, 4, 1, None, 1)


def test_an_appended_row_that_is_too_early_raises(tmp_path):
    pipeline = dz.read_csv(tmp_path / "*.csv").window("x", 2, order="t")
    (tmp_path / "1.csv").write_text("t,x\n1,1\n5,2\n9,3\n")
    pipeline.write(tmp_path / "s")
    (tmp_path / "2.csv").write_text("t,x\n10,4\n3,5\n")
    with pytest.raises(dz.StepError, match=r"comes before rows that the store holds.*row 1 of \S*2.csv"):
        pipeline.write(tmp_path / "s", mode="append")
    assert len(dz.open(tmp_path / "s")["train"]) == 2


@pytest.mark.parametrize(
    "gap", ["1h", "60min", "3600s", "1 hour", np.timedelta64(1, "h"), datetime.timedelta(hours=1), pd.Timedelta("1h")]
)
def test_max_gap_takes_any_usual_duration(gap):
    source = dz.from_numpy({"t": np.array([0, 1, 2, 4, 5], "M8[h]").astype("M8[us]"), "x": np.arange(5)})
    assert source.window("x", 2, order="t", max_gap=gap).head()["x"].tolist() == [[0, 1], [1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda p: p.window("x", 2, order="t", max_gap=1), "must be a duration"),
        (lambda p: p.window("x", 2, order="n", max_gap="1h"), "must be a number"),
        (lambda p: p.standardize(dz.numeric()).window("x", 2, order="n", max_gap=1), "has been scaled"),
        (lambda p: p.window("n", 2, order="x"), '"x" has a missing value'),
        (lambda p: p.window("x", 9), "No group in it has 9 rows"),
    ],
)
def test_a_window_that_cannot_be_right_raises(build, steps, message):
    source = dz.from_numpy({"t": np.arange(3).astype("M8[s]"), "n": np.arange(3), "x": np.array([1, np.nan, 3])})
    with pytest.raises(dz.StepError, match=message):
        build(steps(source))


@pytest.mark.parametrize("compact", [False, True])
def test_the_hourly_series_gives_the_windows_of_each_period(public, build, compact):
    frame = pd.read_csv(public / "ett" / "ETTh1.csv", parse_dates=["date"])
    assert frame["OT"].sum() == pytest.approx(232_115.78)
    store = build(
        dz.read_csv(public / "ett" / "ETTh1.csv")
        .split_at("date", {"val": "2018-01-01"})
        .standardize(dz.numeric())
        .window(dz.numeric(), 96, order="date", max_gap="1h", target="OT", horizon=24)
        .select(x=dz.numeric(), y="target"),
        compact=compact,
    )
    values, train = frame.drop(columns="date").to_numpy(), (frame["date"] < "2018-01-01").to_numpy()
    values = (values - values[train].mean(0)) / values[train].std(0)
    for name, rows in {"train": values[train], "val": values[~train]}.items():
        batch = everything(store[name])
        expected = np.lib.stride_tricks.sliding_window_view(rows[:-24], 96, axis=0).transpose(0, 2, 1)
        np.testing.assert_allclose(batch["x"], expected, atol=1e-6)
        np.testing.assert_allclose(batch["y"], rows[96 + 23 :, -1], atol=1e-9)
    assert store["val"].fields["x"].names == list(frame.columns[1:])


def test_groups_that_are_too_short_are_counted_in_a_warning(build):
    users = np.repeat(np.arange(30), [2, 5, 9] * 10)
    source = dz.from_numpy({"user": users, "x": np.ones(len(users))})
    with pytest.warns(dz.DzWarning, match='10 of 30 groups of "user" gave no window.*5 rows'):
        serve = build(source.window("x", 5, by="user")).preprocessor()
    with pytest.warns(dz.DzWarning, match="1 of 2 groups"):
        assert serve({"user": users[:7], "x": np.ones(7)})["user"].tolist() == [1]


@pytest.mark.parametrize(
    "between", [lambda rows: rows, lambda rows: rows.standardize("v").shuffle(), lambda rows: rows.map(dict)]
)
def test_labels_that_were_imputed_are_counted_in_a_warning_also_in_an_append(tmp_path, between):
    def write(first, missing):
        values = np.arange(20.0)
        values[missing] = np.nan
        rows = between(dz.from_numpy({"t": first + np.arange(20), "v": values}).impute("v"))
        rows.window("v", 3, order="t", target="v").write(tmp_path / "s", mode="append")

    with pytest.warns(dz.DzWarning, match='2 of 17 labels are not real values of "v"'):
        write(0, [1, 7, 19])
    with pytest.warns(dz.DzWarning, match="1 of 20 labels"):
        write(20, [0])
    write(40, [])


def test_the_way_out_of_imputed_labels_works(build):
    source = dz.from_numpy({"v": [0, 1, np.nan, 3, 4]}).map(lambda batch: {**batch, "real": batch["v"]}).impute("v")
    store = build(source.window("v", 2, target="real").filter(lambda batch: ~np.isnan(batch["target"])))
    assert everything(store["train"])["target"].tolist() == [3, 4]
