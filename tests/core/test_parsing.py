"""New values are read as the store's source read its own. The oracle is what a build stored."""

import pickle

import numpy as np
import pytest

import dz
from dz.core.arrays import DictionaryArray, objects
from dz.core.parsing import ValueFormat, coerce, value_formats
from dz.core.schema import TEXT, Field
from dz.core.table import plain


def formats_of(store):
    return pickle.loads(pickle.dumps(value_formats(store.manifest.recipe["source"], store.manifest.sources["notes"])))


def read(values, dtype, value_format, **options):
    values = objects(values) if isinstance(values, list) else values
    return plain(coerce(values, Field(np.dtype(dtype)), "x", value_format=value_format, **options))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (
            {
                "comma": ["1.234,5", "1.234", "−2,5", "1 000", "nil", "1,5e3"],
                "point": ["1,234.5", "1,234", "1.234", "#DIV/0!", "+3", "-inf"],
                "whole": ["1.234.567", "1.234", "12", "-5", "1'000", "0"],
                "day": ["31/12/2024", "01/02/2024", "5 Jan 2024", "0000-00-00", "2024-02-01T10:00+01:00", ".."],
                "month": ["12/31/2024", "01/02/2024", "1/2/24 1:05 pm", "", "NA", "1/2/2024 0:00:00.000000001"],
            },
            {},
        ),
        (
            {
                "number": ["-999", "-999.0", " -999 ", "1.5", "unknown", "-9990"],
                "text": ["-999", "a", "NA", "unknown", "", "-999,00"],
                "day": ["19000101", "20240102", "unknown", "20241231", "", "-999"],
                "flag": ["yes", "N", "t", "0", "1.0", "FALSE"],
                "code": ["007", "7.0", "1e3", "8", "9", "10"],
            },
            {
                "missing": ["-999", "unknown", "19000101"],
                "date_format": {"day": "%Y%m%d"},
                "types": {"flag": "bool", "code": "int"},
            },
        ),
        ({"a": ["1.234", "1,234"], "b": ["01/02/2026", "03/04/2026"]}, {"decimal": ",", "date_format": "%m/%d/%Y"}),
    ],
)
def test_cells_give_what_the_build_stored(tmp_path, build, columns, options):
    rows = [columns, *zip(*columns.values(), strict=True)]
    (tmp_path / "t.csv").write_text("".join(";".join(row) + "\n" for row in rows), "utf-8")
    store = build(dz.read_csv(tmp_path / "t.csv", **options))
    formats = formats_of(store)
    for name, stored in store["train"][:].items():
        for cells in (objects(columns[name]), DictionaryArray.encode(objects(columns[name]))):
            np.testing.assert_array_equal(read(cells, stored.dtype, formats[name]), stored, name)


@pytest.mark.parametrize(
    "values", [[-999, 1], [-999.0, 1], [-99.9, "1"], np.array([-999, 1]), np.array([-99.9, 1]), np.float32([-99.9, 1])]
)
def test_a_marker_is_missing_whatever_its_type(values):
    value_format = ValueFormat(("-999", "-99,9", "none given"), (",",))
    np.testing.assert_array_equal(read(values, "f8", value_format), [np.nan, 1])


def test_a_marker_among_whole_numbers_is_missing_or_refused():
    np.testing.assert_array_equal(
        read(np.array([-999, 1]), "i8", ValueFormat(("-999",)), allow_missing=True), [np.nan, 1]
    )
    with pytest.raises(dz.StepError, match="-999"):
        read(np.array([1, -999]), "i8", ValueFormat(("-999",)))


def test_markers_of_text_and_times_in_other_types():
    assert read([-999, -999.0, 5], TEXT, ValueFormat(("-999",))).tolist() == ["", "", "5"]
    times = np.array(["1900-01-01", "2024-01-02"], "M8[us]")
    expected = np.array(["NaT", "2024-01-02"], "M8[us]")
    for values in (times, times.tolist(), [19000101, 20240102]):
        value_format = ValueFormat(("19000101",), date_format="%Y%m%d")
        np.testing.assert_array_equal(read(values, "M8[us]", value_format), expected)


@pytest.mark.parametrize(
    ("cell", "dtype", "value_format"),
    [
        ("1,234", "f8", ValueFormat()),
        ("1.234", "f8", ValueFormat(decimals=(",", "."))),
        ("1,5", "f8", ValueFormat(decimals=(".",))),
        ("01/02/2026", "M8[us]", ValueFormat()),
        ("02/13/2026", "M8[us]", ValueFormat(day_order="dmy")),
    ],
)
def test_a_cell_that_the_format_does_not_decide_is_refused(cell, dtype, value_format):
    with pytest.raises(dz.StepError, match=cell):
        read([cell], dtype, value_format)


@pytest.mark.parametrize("dropped", ["id", ["id"], dz.matching("i.")])
def test_formats_follow_the_columns_of_a_zip(tmp_path, build, dropped):
    (tmp_path / "a.csv").write_text("id;v\n1;0,5\n2;1,5\n")
    left = dz.read_csv(tmp_path / "a.csv", missing="-1").drop(dropped).rename({"v": "w"})
    right = dz.from_numpy({"id": np.arange(2), "v": np.arange(2)})
    assert formats_of(build(dz.zip(left, right))) == {"w": ValueFormat(("-1",), (",",))}
    assert formats_of(build(right)) == {}
