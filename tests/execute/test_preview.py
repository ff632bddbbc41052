import collections
import shutil
from pathlib import Path

import numpy as np
import pytest

import dz
from benchmarks.workloads import wide_pipeline, write_csv
from dz.execute import preview


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "wide.csv"
    write_csv("wide", path, 60_000)
    return path


def test_a_plan_writes_nothing_and_is_near_the_build(wide, build):
    pipeline = wide_pipeline(wide, shuffle=True)
    plan = pipeline.plan()
    assert list(wide.parent.iterdir()) == [wide]
    store = build(pipeline)
    assert (plan.exact, plan.fields["x"].shape) == (False, (1000,))
    assert plan.splits == pytest.approx({name: len(dataset) for name, dataset in store.items()}, rel=0.1)
    assert plan.output_bytes == pytest.approx(60_000 * 4008, rel=0.05)
    assert plan.stored_bytes == pytest.approx(store.nbytes, rel=0.2)
    assert plan.compact_bytes == pytest.approx(build(pipeline, compact=True).nbytes, rel=0.3)
    for word in ("rows", "field x", "output", "compact", "scratch", "requests", "memory per task"):
        assert word in str(plan)


@pytest.mark.parametrize(("categories", "numbers", "lists"), [(3, 5, False), (50, 1, False), (3, 1, True)])
def test_a_plan_of_a_small_store_counts_its_padding_and_indexes(build, categories, numbers, lists):
    columns = {"c": np.arange(200) % categories, "a": np.random.default_rng(0).normal(size=(200, numbers))}
    source = dz.from_numpy(columns | {"y": dz.Ragged.from_rows(map(np.arange, range(200))) if lists else np.ones(200)})
    pipeline = source.split({"train": 0.8, "val": 0.2}).one_hot("c").select(x=["c", "a"], y="y")
    plan = pipeline.plan()
    for compact, estimate in [(False, plan.stored_bytes), (True, plan.compact_bytes)]:
        shards = Path(str(build(pipeline, compact=compact).location)).glob("*/*/c/**/*")
        assert estimate == pytest.approx(sum(path.stat().st_size for path in shards if path.is_file()), rel=0.25)


def test_a_plan_counts_the_windows_of_groups_that_a_sample_only_begins():
    source = dz.from_numpy({"g": np.arange(300_000) % 100, "x": np.zeros(300_000, "f4")})
    assert source.window("x", 96, by="g", stride=2).plan().rows == pytest.approx(100 * (3000 - 95) / 2, rel=0.1)


def test_head_reads_on_until_a_filter_has_left_enough():
    source = dz.from_numpy({"x": np.arange(200_000)}).filter(lambda b: b["x"] >= 50_000).rescale("x")
    assert np.diff(source.head(3)["x"]).min() > 0
    assert dz.from_numpy({"x": np.arange(3)}).filter(lambda b: b["x"] < 0).head()["x"].shape == (0,)


@pytest.mark.parametrize("long_build", [False, True])
def test_write_refuses_a_disk_that_is_clearly_too_small(wide, tmp_path, monkeypatch, long_build):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(1_000_000))
    monkeypatch.setattr(preview, "_LONG_BUILD", 0 if long_build else 10**12)
    with pytest.raises(dz.StoreError, match=r"needs about .* only 1.00 MB free"):
        wide_pipeline(wide).write(tmp_path / "store")
    assert not list(tmp_path.glob("store/train"))
    assert not long_build or not (tmp_path / "store").exists()


def test_a_long_build_finds_a_misspelt_column_before_it_starts(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(preview, "_LONG_BUILD", 0)
    with pytest.raises(dz.StepError, match='Did you mean "label"'):
        dz.read_csv(wide).target("lable").write(tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_users_text_stays_text_when_things_are_shown(build):
    name = "<script>\x1b[31m"
    pipeline = dz.from_numpy({name: np.array([name, "b"])}).one_hot(name)
    store = build(pipeline)
    for thing in (pipeline, pipeline.plan(), store, store["train"]):
        assert "<script>" in repr(thing)
        assert "&lt;script&gt;" in thing._repr_html_()
        assert "<script>" not in thing._repr_html_()
        assert "\x1b" not in repr(thing) + thing._repr_html_()
