import itertools
import operator
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client

import dz
from benchmarks.workloads import wide_pipeline, write_csv
from tests.support import everything, python


def files(store):
    return {str(p.relative_to(store.path)): p.read_bytes() for p in Path(store.path).rglob("*") if p.is_file()}


def differences(actual, expected):
    """Each file that differs, with both its versions around the first such byte. pytest would print all of each."""
    found = {}
    for name in actual.keys() | expected.keys():
        if actual.get(name) != expected.get(name):
            versions = [each.get(name, b"no such file") for each in (actual, expected)]
            at = len(list(itertools.takewhile(bool, map(operator.eq, *versions))))
            found[name] = [data[max(0, at - 200) : at + 100] for data in versions]
    return found


def test_the_main_job_equals_pandas(tmp_path, build):
    write_csv("wide", tmp_path / "wide.csv", 70_000)
    batch = everything(build(wide_pipeline(tmp_path / "wide.csv"))["train"])
    frame = pd.read_csv(tmp_path / "wide.csv")
    numbers = frame.filter(regex="^n")
    numbers = numbers.fillna(numbers.mean())
    np.testing.assert_allclose(batch["x"][:, :12], (numbers - numbers.mean()) / numbers.std(ddof=0), atol=1e-6)
    assert np.array_equal(batch["x"][:, 12:], pd.get_dummies(frame.filter(regex="^c")))
    assert np.array_equal(batch["y"], frame["label"])


def test_threads_a_given_client_and_the_active_one_write_the_same_bytes(tmp_path, build, client):
    write_csv("wide", tmp_path / "wide.csv", 20_000)
    pipeline = wide_pipeline(tmp_path / "wide.csv", shuffle=True)
    expected = files(build(pipeline))
    assert differences(files(build(pipeline, client=client)), expected) == {}
    with Client(client.scheduler.address):
        assert differences(files(build(pipeline)), expected) == {}
        pids = everything(build(dz.from_numpy({"x": [1]}).map(lambda b: {"pid": [os.getpid()]}))["train"])
    assert pids["pid"][0] in client.run(os.getpid).values()


def test_scratch_is_gone_after_the_commit_and_its_neighbours_are_not(tmp_path, build):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch" / "mine").write_text("keep")
    pipeline = dz.from_numpy({"x": np.arange(50)}).shuffle()
    for store in (build(pipeline), build(pipeline, scratch=tmp_path / "scratch")):
        assert sorted(files(store)) == ["train/x/c/0", "train/x/zarr.json", "train/zarr.json", "zarr.json"]
    assert [path.name for path in (tmp_path / "scratch").iterdir()] == ["mine"]


def test_a_failed_build_never_opens_and_the_mended_recipe_replaces_it(tmp_path):
    source = dz.from_numpy({"x": np.arange(5)})
    with pytest.raises(dz.StepError):
        source.drop("y").write(tmp_path / "store")
    with pytest.raises(dz.IncompleteStoreError):
        dz.open(tmp_path / "store")
    assert len(source.write(tmp_path / "store")["train"]) == 5


def test_mistakes_around_a_store_are_named(tmp_path, build):
    source = dz.from_numpy({"x": np.arange(5)})
    with pytest.raises(dz.StoreError, match="no dz store at"):
        dz.open(tmp_path / "nothing")
    with pytest.raises(KeyError, match=r'no split "trian". Did you mean "train"'):
        build(source)["trian"]
    with pytest.raises(dz.SourceError, match="has no rows"):
        build(dz.from_numpy({"x": np.arange(0)}))
    for options in ({"mode": "w"}, {"memory": "lots"}, {"client": "tcp://127.0.0.1:1"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            build(source, **options)


def test_dataset_applies_steps_that_need_no_pass_and_points_to_write_for_others(tmp_path, build):
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(6, 2))
    source = dz.read_npy(tmp_path / "x.npy")
    pipeline = (
        source.cast("x", "float32")
        .map(lambda b: {"x": b["x"] + 1})
        .augment(lambda row, copy, rng: {"x": row["x"] + rng.random()}, 2)
        .polynomial("x")
    )
    np.testing.assert_equal(pipeline.dataset()[[7, 0, 11]], build(pipeline)["train"][[7, 0, 11]])
    for refused in (source.standardize("x"), source.shuffle(), source.filter(lambda b: b["x"][:, 0] > 0)):
        with pytest.raises(dz.DzError, match="write"):
            refused.dataset()


def test_import_is_light_and_a_build_of_a_csv_needs_no_pandas(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,x\n2.5,y\n")
    code = """if True:
        import sys, dz
        print(sorted({"numpy", "dask", "torch"} & set(sys.modules)))
        dz.read_csv(sys.argv[1] + "/a.csv").one_hot("b").write(sys.argv[1] + "/store")
        print(sorted({"pandas", "distributed", "zarr", "torch"} & set(sys.modules)))
    """
    assert python(code, tmp_path).split() == ["[]", "[]"]
