"""The executor runs the plan that `plan()` prints, calls each function once for a row, and frees its scratch."""

import logging

import numpy as np
import pytest

import dz
from dz.storage import Location
from tests.support import everything

ROWS = 3000
SOURCE = dz.from_numpy({"id": np.arange(ROWS), "x": np.arange(ROWS) % 17.0, "name": np.arange(ROWS).astype(str)})


def test_the_stages_that_run_are_those_of_the_plan(build, caplog):
    pipeline = SOURCE.map(dict).split_at("id", {"val": 2000}).standardize("x").window("x", 3, order="id").shuffle()
    plan = pipeline.plan()
    with caplog.at_level(logging.DEBUG, "dz"):
        build(pipeline)
    ran = [record.args[1] for record in caplog.records if record.msg.startswith("Stage %s: ")]
    assert tuple(ran) == plan.stages
    assert all(f"stage {stage.name}" in str(plan) for stage in ran)
    assert "codec" in caplog.text and "Beginning the build" in caplog.text


@pytest.mark.parametrize(
    "later",
    [
        lambda rows: rows.drop("name"),
        lambda rows: rows,
        lambda rows: rows.standardize("x"),
        lambda rows: rows.impute("x", "median").bucketize("x", 4).encode("name"),
        lambda rows: rows.split({"train": 0.5, "val": 0.5}).rescale("x"),
        lambda rows: rows.split({"train": 0.5, "val": 0.5}, by="x"),
        lambda rows: rows.shuffle(),
        lambda rows: rows.shuffle().standardize("x"),
        lambda rows: rows.filter(lambda batch: batch["x"] > 1).standardize("x"),
        lambda rows: rows.window("x", 3, order="id"),
    ],
)
def test_a_function_is_called_once_for_each_row_beyond_the_first(build, later):
    calls = np.zeros(100_000, int)

    def counted(batch):
        calls[batch["id"]] += 1
        return batch

    ids = np.arange(len(calls))
    source = dz.from_numpy({"id": ids, "x": ids % 17.0, "name": np.array(["a", "b"])[ids % 2]})
    build(later(source.map(counted, version=1)))
    # The trial and the choice of a codec see some rows again.
    assert calls.min() == 1 and (calls > 1).mean() < 0.1


def test_scratch_holds_no_copy_of_the_rows_that_a_later_one_has_replaced(tmp_path, monkeypatch):
    copies, put = [], Location.put

    def counting_put(self, *args, **options):
        put(self, *args, **options)
        copies.append(len(list(tmp_path.glob("s/.dz/scratch/*/data/*"))))

    monkeypatch.setattr(Location, "put", counting_put)
    SOURCE.map(dict).standardize("x").shuffle().filter(lambda b: b["id"] > 5).shuffle(1).write(tmp_path / "s")
    assert max(copies) == 2 and copies[-1] == 1


def failing_late(batch):
    if (batch["x"] == 40_000).any():
        raise ValueError("bad row")
    return batch


@pytest.mark.parametrize("step", [lambda rows: rows.cast("x", "int16"), lambda rows: rows.map(failing_late)])
def test_an_overwrite_that_fails_on_a_late_row_leaves_the_old_store_whole(place, small_shards, step):
    def write(pipeline):
        return pipeline.write(place / "s", mode="overwrite", storage_options=place.options)

    write(dz.from_numpy({"x": np.arange(5000)}))
    values = np.append(np.zeros(40_000, int), 40_000)
    with pytest.raises(dz.StepError, match="row 40,000"):
        write(step(dz.from_numpy({"x": values})))
    old = dz.open(place / "s", storage_options=place.options)
    old.verify()
    assert everything(old["train"])["x"].tolist() == list(range(5000))
    assert everything(write(dz.from_numpy({"x": values}))["train"])["x"].tolist() == values.tolist()
    assert place.names("s/.dz") == []


def test_scaling_is_the_same_to_the_last_bit_at_any_block_size(tmp_path, build):
    np.savetxt(tmp_path / "x.csv", np.random.default_rng(0).lognormal(0, 3, 60_000), header="x", comments="")
    stores = [
        build(dz.read_csv(tmp_path / "x.csv", block_size=size).standardize("x")) for size in (30_000, 77_777, None)
    ]
    assert len({everything(store["train"])["x"].tobytes() for store in stores}) == 1


def test_a_second_dataset_of_the_same_file_finds_its_rows_in_the_cache(bucket, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(50_000))
    url = bucket.upload(tmp_path / "x.npy")
    for _ in range(2):
        loader = dz.read_npy(url, storage_options=bucket.options).dataset().loader(50_000, cache=tmp_path / "cache")
        bucket.requests()
        assert [batch["x"].tolist() for batch in loader] == [list(range(50_000))]
    assert not bucket.requests()
