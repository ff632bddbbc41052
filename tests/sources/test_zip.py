import numpy as np
import pytest

import dz
from tests.support import assert_same_batch

X, Y = np.arange(20.0).reshape(10, 2), np.arange(10)


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "x1.npy", X[:3])
    np.save(tmp_path / "x2.npy", X[3:])
    return dz.read_npy(tmp_path / "x*.npy")


@pytest.mark.parametrize("cuts", [[], [3], [2, 7]])
def test_rows_line_up_however_the_files_divide_them(data, tmp_path, rows, cuts):
    for number, labels in enumerate(np.split(Y, cuts)):
        np.save(tmp_path / f"y{number}.npy", labels)
    pipeline = dz.zip(data, dz.read_npy(tmp_path / "y*.npy").rename({"x": "y"}))
    assert_same_batch(rows(pipeline), {"x": X, "y": Y})
    assert_same_batch(pipeline.dataset()[[9, 0, 4]], {"x": X[[9, 0, 4]], "y": Y[[9, 0, 4]]})


def test_paired_files_of_other_lengths_are_named_in_a_warning(data, tmp_path, rows):
    np.save(tmp_path / "y1.npy", Y[:5])
    np.save(tmp_path / "y2.npy", Y[5:])
    pipeline = dz.zip(data, dz.read_npy(tmp_path / "y*.npy").rename({"x": "y"}))
    for read in (rows, lambda pipeline: pipeline.dataset()[:]):
        with pytest.warns(dz.DzWarning, match=r"2 of 2 pairs.*x1\.npy has 3, \S*y1\.npy has 5"):
            assert_same_batch(read(pipeline), {"x": X, "y": Y})


def test_a_shared_name_must_be_renamed_or_dropped(data):
    labels = dz.from_numpy({"x": Y, "y": Y})
    with pytest.raises(dz.SourceError, match=r'"x".*rename'):
        dz.zip(data, labels).head()
    assert_same_batch(dz.zip(data, labels.drop("x")).head(10), {"x": X, "y": Y})


def test_unequal_row_counts_raise(data, rows):
    with pytest.raises(dz.SourceError, match=r"x1\.npy.* has 10, from_numpy.* has 9"):
        rows(dz.zip(data, dz.from_numpy({"y": Y[:9]})))


def test_a_change_in_any_source_is_noticed(data, tmp_path):
    for number, first in enumerate([data, dz.from_numpy({"x": X})]):
        dz.zip(first, dz.from_numpy({"y": Y})).write(tmp_path / f"store{number}")
        with pytest.raises(dz.StoreError):
            dz.zip(first, dz.from_numpy({"y": Y + 1})).write(tmp_path / f"store{number}")


def test_skipped_rows_never_shift_the_labels(tmp_path, rows):
    np.save(tmp_path / "1.npy", X)
    (tmp_path / "0.npy").touch()
    with pytest.raises(dz.SourceError, match="no longer line up"):
        rows(dz.zip(dz.read_files(tmp_path / "*.npy", on_error="skip"), dz.from_numpy({"y": [0]})))


def test_other_steps_must_come_after(data):
    with pytest.raises(dz.DzError, match="source 2 has the step shuffle"):
        dz.zip(data, data.shuffle(seed=0))
    with pytest.raises(dz.DzError, match="two or more"):
        dz.zip(data, "labels.csv")
