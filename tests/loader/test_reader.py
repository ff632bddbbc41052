"""Rows that a saved state cannot tell apart are still told apart by a mix, a cache and Dask."""

import os
import pickle

import dask
import numpy as np
import pytest

import dz

CATS, DOGS = np.arange(300), np.arange(300) + 1000


def values(batches):
    return np.concatenate([batch["x"] for batch in batches]).tolist()


def saved(path, rows):
    path.parent.mkdir(exist_ok=True)
    np.save(path, rows)
    return dz.read_npy(path)


def adding(amount):
    return lambda batch: {"x": batch["x"] + amount}


@pytest.fixture(params=["files", "functions", "memory", "stores", "subsets", "pickles"])
def pair(request, tmp_path):
    """Datasets of `CATS` and of `DOGS`, as alike as can be."""
    pipelines = saved(tmp_path / "cats/x.npy", CATS), saved(tmp_path / "dogs/x.npy", DOGS)
    if request.param == "functions":
        pipelines = pipelines[0].map(adding(0)), pipelines[0].map(adding(1000))
    elif request.param == "memory":
        pipelines = dz.from_numpy({"x": CATS}), dz.from_numpy({"x": DOGS})
    elif request.param == "stores":
        return [pipeline.write(tmp_path / f"store-{n}")["train"] for n, pipeline in enumerate(pipelines)]
    elif request.param == "subsets":
        both = saved(tmp_path / "both/x.npy", np.concatenate([CATS, DOGS])).dataset()
        return both.subset(slice(300)), both.subset(slice(300, None))
    datasets = [pipeline.dataset() for pipeline in pipelines]
    return pickle.loads(pickle.dumps(datasets)) if request.param == "pickles" else datasets


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"balance": "x"}])
def test_a_mix_of_like_datasets_draws_from_each(pair, options):
    assert sorted(values(dz.mix(pair).loader(50, **options))) == [*CATS, *DOGS]


def test_like_datasets_get_their_own_rows_from_one_cache(pair, tmp_path):
    for dataset, rows in zip(pair, (CATS, DOGS), strict=True):
        assert values(dataset.loader(50, cache=tmp_path / "cache")) == rows.tolist()


def test_like_datasets_keep_their_rows_in_one_dask_graph(pair):
    cats, dogs = dask.compute(*(dataset.to_dask()["x"] for dataset in pair))
    assert (cats.tolist(), dogs.tolist()) == (CATS.tolist(), DOGS.tolist())


def test_a_changed_file_is_not_served_from_the_cache_or_under_its_old_keys(tmp_path):
    before = saved(tmp_path / "x.npy", CATS).dataset()
    list(before.loader(50, cache=tmp_path / "cache"))
    pipeline = saved(tmp_path / "x.npy", DOGS)
    os.utime(tmp_path / "x.npy", (1e9, 1e9))
    after = pipeline.dataset()
    assert values(after.loader(50, cache=tmp_path / "cache")) == DOGS.tolist()
    assert after.to_dask()["x"].name != before.to_dask()["x"].name


def test_a_state_resumes_on_copies_of_the_files(small, tmp_path):
    rows = np.arange(5000)
    one = saved(tmp_path / "a/x.npy", rows).dataset()
    copies = [saved(tmp_path / f"{name}/x.npy", rows).dataset() for name in "bc"]
    loader, resumed = (dz.mix(datasets).loader(50, shuffle=True) for datasets in ([one, one], copies))
    expected = values(loader)
    resumed.load_state_dict(loader.state_dict(batches=7))
    assert values(resumed) == expected[350:]
