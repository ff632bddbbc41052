import pickle
import warnings

import numpy as np
import pytest
import zarr

import dz
from tests.support import assert_same_batch, everything

xarray = pytest.importorskip("xarray")
h5py = pytest.importorskip("h5py")

F32 = np.float32
# What is stored, and its attributes.
CASES = {
    "fill": (np.array([1.5, -9999, 3], "f4"), {"_FillValue": F32(-9999)}),
    "fill of small integers": (np.array([1, -99, 3], "i2"), {"_FillValue": np.int16(-99)}),
    "fill of integers": (np.array([[1, -9], [2**30 + 1, 3]], ">i4"), {"_FillValue": np.int32(-9)}),
    "several missing": (np.array([1, 98, 99], "u1"), {"missing_value": np.array([98, 99], "u1")}),
    "packed": (np.array([1, -99, 3], "i2"), {"scale_factor": 0.1, "add_offset": 273.15, "_FillValue": np.int16(-99)}),
    "packed in float32": (np.array([1, 2, 3], "i2"), {"scale_factor": F32(0.1), "add_offset": F32(5)}),
    "offset": (np.array([1, 2, 3], "i1"), {"add_offset": 1000.0}),
    "unsigned": (np.array([1, -56, -1], "i1"), {"_Unsigned": "true", "_FillValue": np.int8(-1)}),
    "days": (np.array([0, 366, -1]), {"units": "days since 2020-1-1", "_FillValue": np.int64(-1)}),
    "fractions": (np.array([0.5, 1051896.25, np.nan]), {"units": "hours since 1900-01-01 00:00:0.0"}),
    "zone": (np.array([0, 90], "i4"), {"units": "seconds since 1992-10-08T15:15:42.5-06:00", "calendar": "gregorian"}),
    "duration": (np.array([1, 36]), {"units": "hours", "dtype": "timedelta64[ns]"}),
    "bool": (np.array([0, 1], "i1"), {"dtype": "bool"}),
}


def save_hdf5(path, values, attributes):
    with h5py.File(path, "w") as file:
        file["v"] = values
        file["v"].attrs.update(attributes)
    return path


def by_xarray(values, attributes):
    variable = xarray.Variable(["row", "k"][: values.ndim], values, attributes)
    return xarray.decode_cf(xarray.Dataset({"v": variable}))["v"].values


@pytest.mark.filterwarnings("ignore:variable 'v' has multiple fill")
@pytest.mark.parametrize(("values", "attributes"), CASES.values(), ids=CASES)
def test_attributes_are_named_in_a_warning_and_decoded_as_xarray_does(tmp_path, rows, values, attributes):
    path = save_hdf5(tmp_path / "a.h5", values, attributes)
    with pytest.warns(dz.DzWarning, match=r'a\.h5.* in 1 of the arrays: "v" .*decode=True') as caught:
        np.testing.assert_array_equal(rows(dz.read_hdf5(path))["v"], values)
    assert all(name in str(caught[0].message) for name in attributes)
    assert caught[0].message.hint == {"decode": True}
    assert_same_batch(rows(dz.read_hdf5(path, decode=True)), {"v": by_xarray(values, attributes)})


@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_from_xarray_is_decoded_in_head_dataset_build_and_append(tmp_path, version):
    def save(name, fill):
        columns = {
            "packed": ("row", [1.5, np.nan, 3]),
            "filled": ("row", [np.nan, 0, 2.5]),
            "plain": ("row", [0, 1, 2]),
            "when": ("row", np.array(["2020-01-01", "NaT", "2021-06-01T12"], "M8[ns]")),
        }
        encoding = {"packed": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": fill}, "filled": {"_FillValue": fill}}
        xarray.Dataset(columns).to_zarr(tmp_path / name, zarr_format=version, encoding=encoding)
        decoded = xarray.open_zarr(tmp_path / name)
        return {name: decoded[name].values for name in sorted(columns)}

    first = save("p1.zarr", -99)
    with pytest.warns(dz.DzWarning, match=r'3 of the arrays: "filled" \(_FillValue\), "packed".*"when" \(units'):
        assert dz.read_zarr(tmp_path / "p1.zarr").head()["filled"][0] == -99
    pipeline = dz.read_zarr(tmp_path / "p*.zarr", decode=True)
    assert_same_batch(pipeline.head(), first)
    assert_same_batch(everything(pickle.loads(pickle.dumps(pipeline.dataset()))), first)
    pipeline.write(tmp_path / "store")
    second = save("p2.zarr", -77)
    both = {name: np.concatenate([first[name], second[name]]) for name in first}
    assert_same_batch(everything(pipeline.write(tmp_path / "store", mode="append")["train"]), both)
    with pytest.raises(dz.StoreError, match="decode"):
        dz.read_zarr(tmp_path / "p*.zarr").write(tmp_path / "store", mode="append")


def test_attributes_that_change_nothing_give_no_warning(tmp_path):
    idle = {"_FillValue": np.nan, "units": "days", "long_name": "age", "_Unsigned": "true", "calendar": "noleap"}
    zarr.create_array(tmp_path / "a.zarr", data=np.array([0, 1]), zarr_format=2, fill_value=0)
    with warnings.catch_warnings(action="error"):
        assert dz.read_hdf5(save_hdf5(tmp_path / "a.h5", [1.0], idle)).head()["v"].tolist() == [1]
        assert dz.read_zarr(tmp_path / "a.zarr", decode=True).head()["x"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("values", "attributes", "wanted"),
    [
        (np.array([1, 1e20], "f4"), {"missing_value": 1e20}, [1, np.nan]),
        (np.array([1, -9], "i2"), {"missing_value": "-9"}, [1, np.nan]),
        (np.array([-1, 0, 9, 10], "i2"), {"valid_range": [0, 9]}, [np.nan, 0, 9, np.nan]),
        (np.array([-1, 4, 10], "i2"), {"valid_max": 9, "scale_factor": 0.5}, [-0.5, 2, np.nan]),
        (np.array([2, 4, 10], "i2"), {"valid_min": 101.5, "add_offset": 99.0}, [np.nan, 103, 109]),
        (np.array([1, -56, -1], "i1"), {"_Unsigned": "true", "valid_range": np.array([0, -6], "i1")}, [1, 200, np.nan]),
    ],
)
def test_markers_in_another_type_and_values_outside_the_valid_range_are_missing(tmp_path, values, attributes, wanted):
    found = dz.read_hdf5(save_hdf5(tmp_path / "a.h5", values, attributes), decode=True).head()["v"]
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("values", "attributes", "message"),
    [
        ([1], {"units": "days since 2000-01-01", "calendar": "360_day"}, "360_day"),
        ([17_500_000], {"units": "hours since 1-1-1"}, "0001-01-01 in the calendar"),
        ([1], {"units": "months since 2000-01-01"}, "months"),
        ([1], {"units": "days since launch"}, "launch"),
        ([200_000], {"units": "days since 2000-01-01"}, "outside the years"),
        ([2**53 + 1, -1], {"_FillValue": -1}, "large whole numbers"),
        ([1], {"scale_factor": "a tenth"}, "a tenth"),
        (np.ones((2, 2), "u2"), {"MATLAB_class": "char"}, "char"),
    ],
)
def test_what_cannot_be_decoded_exactly_is_refused_by_name(tmp_path, values, attributes, message):
    with pytest.raises(dz.SourceError, match=f'a.h5, dataset "v" cannot be decoded.*{message}'):
        dz.read_hdf5(save_hdf5(tmp_path / "a.h5", values, attributes), decode=True).head()


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3, 7), "compression": "gzip"}])
def test_matlabs_reversed_axes_are_named_and_undone(tmp_path, rows, small_tables, options):
    x, y = np.arange(40 * 5 * 6.0).reshape(40, 5, 6), np.arange(40).reshape(40, 1) % 3 == 0
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=x.T, **options).attrs["MATLAB_class"] = np.bytes_("double")
        file.create_dataset("y", data=y.T.astype("u1")).attrs["MATLAB_class"] = np.bytes_("logical")
    with pytest.raises(dz.SourceError, match=r"MATLAB.*decode=True"):
        dz.read_hdf5(tmp_path / "a.mat").head()
    with pytest.warns(dz.DzWarning, match=r"axes in reverse.*decode=True"):
        assert_same_batch(rows(dz.read_hdf5(tmp_path / "a.mat", keys="x")), {"x": x.T})
    decoded = dz.read_hdf5(tmp_path / "a.mat", decode=True)
    assert_same_batch(rows(decoded), {"x": x, "y": y})
    assert_same_batch(decoded.head(3), {"x": x[:3], "y": y[:3]})


def test_a_dimension_of_netcdf_is_no_column_once_decoded(tmp_path):
    with h5py.File(save_hdf5(tmp_path / "a.nc", [1, 2], {}), "a") as file:
        name = np.bytes_("This is a netCDF dimension but not a netCDF variable.         2")
        file.create_dataset("row", (2,), ">f4").attrs["NAME"] = name
    with pytest.warns(dz.DzWarning, match='"row"'):
        assert list(dz.read_hdf5(tmp_path / "a.nc").head()) == ["row", "v"]
    assert list(dz.read_hdf5(tmp_path / "a.nc", decode=True).head()) == ["v"]


@pytest.mark.parametrize("read", [dz.read_hdf5, dz.read_zarr])
def test_decode_is_described_only_where_it_is_set(read):
    assert read("a").source.describe() == {"kind": read.__name__, "keys": None}
    assert read("a", decode=True).source.describe()["decode"] is True
