import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dz
from dz.errors import ArgumentError, UnknownNameError
from dz.store import layout
from tests.loader.stores import series, source, table
from tests.support import assert_same_batch, everything, python

COUNT = 500


@pytest.fixture(scope="module", params=["dense", "source", "compact", "windows"])
def case(request, tmp_path_factory):
    """A dataset, and its rows as arrays."""
    folder = tmp_path_factory.mktemp("dataset")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "CHUNK_BYTES", 512)
        patch.setattr(layout, "SHARD_BYTES", 8192)
        if request.param in ("compact", "windows"):
            pipeline = table(COUNT) if request.param == "compact" else series(2 * COUNT)
            return pipeline.write(folder / "c", compact=True)["train"], everything(
                pipeline.write(folder / "d")["train"]
            )
        columns = {**source(COUNT), "text": np.array([f"<{n}>" * (n % 3) for n in range(COUNT)], object)}
        pipeline = dz.from_numpy(columns)
        return pipeline.dataset() if request.param == "source" else pipeline.write(folder / "d")["train"], columns


def pick(columns, index):
    return {name: values[index] for name, values in columns.items()}


bounds = st.none() | st.integers(-900, 900)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 3, -1, -40]))


@given(slices | st.lists(st.integers(-COUNT, COUNT - 1), max_size=40))
def test_indexing_is_numpys(case, index):
    dataset, columns = case
    assert_same_batch(dataset[index], pick(columns, index))


def test_a_row_has_no_first_axis(case):
    dataset, columns = case
    for index in (0, -1, np.int32(77), np.array(5)):
        assert_same_batch(dataset[index], pick(columns, int(index)))
    assert [row["id"] for row in dataset] == columns["id"].tolist()
    assert {name: (f.dtype, f.shape) for name, f in dataset.fields.items()} == {
        name: (values.dtype, values.shape[1:]) for name, values in columns.items()
    }


def test_writing_to_a_batch_changes_no_later_one(case):
    dataset, columns = case
    expected = columns["x"].copy()
    for index in (slice(0, 4), [1, 3], 2):
        dataset[index]["x"][...] = -1
    np.testing.assert_array_equal(dataset[0:4]["x"], expected[0:4])


def test_a_subset_of_a_subset_is_indexed_like_the_arrays(case):
    dataset, columns = case
    mask = columns["id"] % 3 == 0
    subset, expected = dataset.subset(mask).subset([7, -1, 7, 2]), pick(pick(columns, mask), [7, -1, 7, 2])
    assert len(subset) == 4
    assert_same_batch(everything(pickle.loads(pickle.dumps(subset))), expected)
    assert_same_batch(dataset[mask], pick(columns, mask))


def test_a_bad_index_says_what_is_wrong(case):
    dataset, _ = case
    for index in (len(dataset), -len(dataset) - 1, [0, 10**6], 10**30, np.array([2**63], "u8"), [True, False]):
        with pytest.raises(IndexError, match="the dataset has"):
            dataset[index]
    for index in (1.5, [0.5], [[1]], (1, 2), None, True):
        with pytest.raises(ArgumentError):
            dataset[index]
    with pytest.raises(UnknownNameError, match="indexed by row"):
        dataset["x"]


def test_to_dask_gives_each_field_lazily(case):
    dataset, columns = case
    arrays = dataset.subset(slice(None, None, -2)).to_dask()
    assert_same_batch({name: array.compute() for name, array in arrays.items()}, pick(columns, slice(None, None, -2)))
    np.testing.assert_array_equal(dataset.to_dask()["x"][7, 1:3].compute(), columns["x"][7, 1:3])


def test_names_stay_text_when_a_dataset_is_shown():
    dataset = dz.from_numpy({"<script>\x1b": np.zeros((1200, 3))}).dataset()
    assert "1,200 rows" in repr(dataset) and "\x1b" not in repr(dataset)
    assert "&lt;script&gt;" in dataset._repr_html_() and "<script>" not in dataset._repr_html_()


@pytest.mark.parametrize("remote", [False, True])
def test_a_child_that_is_forked_after_a_read_reads_too(build, request, remote):
    path, options = build(dz.from_numpy(source(COUNT))).location.url, None
    if remote:
        bucket = request.getfixturevalue("bucket")
        path, options = bucket.upload(path, "s"), bucket.options
    code = f"""
import dz, os
data = dz.open({path!r}, storage_options={options!r})["train"]
loader = data.loader(1, shuffle=True)
data[0], next(running := iter(loader))
if not os.fork():
    print(data[400:500]["id"].sum(), sum(batch["id"].sum() for batch in loader), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(code, timeout=90).split() == [str(sum(range(400, 500))), str(sum(range(COUNT)))]
