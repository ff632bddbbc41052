"""A column's type is decided over the whole input."""

import numpy as np
import pytest

import dz
from tests.sources.csv.reading import read, read_alike

MANY = 5_000  # More rows than the head that types are guessed from.


def column(cells, delimiter=","):
    quoted = [f'"{cell}"' if delimiter in cell else cell for cell in cells]
    return f"k{delimiter}v\n" + "".join(f"row{delimiter}{cell}\n" for cell in quoted)


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["1", "-2", "+3", " 4 ", "0"], "int64", [1, -2, 3, 4, 0]),
        (["9223372036854775807", "-9223372036854775808"], "int64", [2**63 - 1, -(2**63)]),
        (["1", "", "NA", "N/A", "NaN", "null", "?", " ", "\\N", "#DIV/0!", "-"], "float64", [1] + [None] * 10),
        (["1e3", ".5", "5.", "-inf", "1E-05", "−2.5"], "float64", [1000, 0.5, 5, -np.inf, 1e-5, -2.5]),
        (["9007199254740992", "", "1152921504606846976"], "float64", [2.0**53, None, 2.0**60]),
        (["1,234,567", "1,234", "12"], "int64", [1234567, 1234, 12]),
        (["1,234.5", "2,000", "12,34,567.25"], "float64", [1234.5, 2000, 1234567.25]),
        (["1.234,5", "2.000", "0,5"], "float64", [1234.5, 2000, 0.5]),
        (["1\u00a0234,5", "2 000", "1'000"], "float64", [1234.5, 2000, 1000]),
        (["0,125", "1,234"], "float64", [0.125, 1.234]),
        (["1.234", "2.500"], "float64", [1.234, 2.5]),
        (["TRUE", "false", "True", "fAlSe"], "bool", [True, False, True, False]),
        (["NaN", "nan"], "float64", [None, None]),
        (["2024-01-31", "", "NULL", "0000-00-00"], "datetime64[us]", ["2024-01-31", None, None, None]),
        (
            ["2024-01-31T10:30:05.25", "2024/2/1 7:05"],
            "datetime64[us]",
            ["2024-01-31T10:30:05.250", "2024-02-01T07:05"],
        ),
        (["2024-01-31 00:30+01:00", "2024-01-31T10:30Z"], "datetime64[us]", ["2024-01-30T23:30", "2024-01-31T10:30"]),
        (
            ["2024-01-31 10:00:00 -0530", "2024-01-31 10:15:00+02"],
            "datetime64[us]",
            ["2024-01-31T15:30", "2024-01-31T08:15"],
        ),
        (["2024-01-31 10:30:00.123456789"], "datetime64[ns]", ["2024-01-31T10:30:00.123456789"]),
        (["9999-12-31 10:30:00.1230000"], "datetime64[us]", ["9999-12-31T10:30:00.123"]),
        (["01/02/2026", "13/02/2026"], "datetime64[us]", ["2026-02-01", "2026-02-13"]),
        (["1/2/2026 12:05 AM", "2/13/26 1:05 pm"], "datetime64[us]", ["2026-01-02T00:05", "2026-02-13T13:05"]),
        (["01.02.2026", "29.02.2024"], "datetime64[us]", ["2026-02-01", "2024-02-29"]),
        (["03/03/2026", "04/04/2026"], "datetime64[us]", ["2026-03-03", "2026-04-04"]),
        (["5 Jan 2024", "March 3rd, 2024", "07-SEP-99"], "datetime64[us]", ["2024-01-05", "2024-03-03", "1999-09-07"]),
        (["Tue, 02 Jan 2024 10:30:00 GMT"], "datetime64[us]", ["2024-01-02T10:30"]),
    ],
)
def test_values_are_read_by_their_form(cells, dtype, values):
    result = read_alike(column(cells), sizes=[9])
    assert (result.types["v"], result.lists["v"], result.warnings) == (dtype, values, [])


@pytest.mark.parametrize(
    "cells",
    [
        ["02134", "10001"],
        ["NA", "DE", "", "null"],
        ["NA", "NA"],
        ["", ""],
        ["0x1F", "0x20"],
        ["1", "9223372036854775808"],
        ["+14155552671", "+14155552672"],
        ["192.168.100.200", "172.217.164.110"],
        ["1.2.3", "1.2.4"],
        ["yes", "no"],
        ["true", "", "false"],
        ["2024-02-30", "2024-02-31"],
        ["10:30", "11:45"],
        ["1", "2", "x"],
    ],
)
def test_text_stays_as_typed(cells):
    result = read_alike(column(cells), sizes=[9])
    assert (result.lists["v"], result.warnings) == (cells, [])


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["123", "", "1582218195625938945"], "float64 would change"),
        (["$1.50", "$2.00"], "not a plain number"),
        (["1.5", "(2.5)"], "not a plain number"),
        ([*"123456789" * 2, "n.d"], "1 of its 19 values"),
    ],
)
def test_text_that_looks_like_numbers_warns(cells, cause):
    result = read_alike(column(cells), sizes=[9])
    assert result.lists["v"] == cells
    (warning,) = result.warnings
    assert cause in warning


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    ("usual", "late", "dtype", "values"),
    [
        ("1", "1.5", "float64", [1, 1.5]),
        ("1", "", "float64", [1, None]),
        ("", "2", "float64", [None, 2]),
        ("", "x", "text", ["", "x"]),
        ("1", "007", "text", ["1", "007"]),
        ("1", " -01", "text", ["1", " -01"]),
        ("1.50", "007", "text", ["1.50", "007"]),
        ("1.50", "+14155552671", "text", ["1.50", "+14155552671"]),
        ("1", "12345678901234567890", "text", ["1", "12345678901234567890"]),
        ("1.5", "12345678901234567890", "text", ["1.5", "12345678901234567890"]),
        ("1.5", "9007199254740993", "text", ["1.5", "9007199254740993"]),
        ("9007199254740993", "", "text", ["9007199254740993", ""]),
        ("9007199254740993", "1", "int64", [9007199254740993, 1]),
        ("1.5", "1e300", "float64", [1.5, 1e300]),
        ("1.234", "2,5", "float64", [1234, 2.5]),
        ("1,234", "2,5", "float64", [1.234, 2.5]),
        ("1,234", "2.5", "float64", [1234, 2.5]),
        ("1,05", "1.234,5", "float64", [1.05, 1234.5]),
        ("01/02/2026", "01/13/2026", "datetime64[us]", ["2026-01-02", "2026-01-13"]),
        ("01/02/2026", "13/01/2026", "datetime64[us]", ["2026-02-01", "2026-01-13"]),
        (
            "2026-01-02",
            "2026-01-02 00:00:00.000000001",
            "datetime64[ns]",
            ["2026-01-02", "2026-01-02T00:00:00.000000001"],
        ),
        ("true", "maybe", "text", ["true", "maybe"]),
    ],
)
def test_a_late_cell_decides_for_the_whole_column(usual, late, dtype, values, delimiter):
    result = read_alike(column([usual] * MANY + [late], delimiter), sizes=[15_000])
    assert result.types["v"] == dtype
    assert result.lists["v"] == [values[0]] * MANY + [values[1]]


@pytest.mark.parametrize("late", ["12,5O", "0x1F", "abc", "2,5"])
@pytest.mark.parametrize("usual", ["1.5", "2.25"])
@pytest.mark.parametrize("block_size", [None, 9_000])
def test_stray_text_among_numbers_raises_with_its_line(usual, late, block_size):
    with pytest.raises(dz.SourceError, match=rf'a\.csv, line 5,002, column "v": expected a number.*"{late}".*types='):
        read(column([usual] * MANY + [late, usual]), block_size=block_size)


def test_hexadecimal_among_whole_numbers_is_stray_text():
    with pytest.raises(dz.SourceError, match=r'line 5,002.*found "0x1F"'):
        read(column(["1"] * MANY + ["0x1F"]))


def test_stray_text_in_the_head_counts_against_the_whole_column():
    assert read(column(["1", "x"] + ["2"] * 96)).types["v"] == "text"
    with pytest.raises(dz.SourceError, match="line 3"):
        read(column(["1", "x"] + ["2"] * 98))
    assert read(column(["1"] * MANY + ["x"] * 60)).types["v"] == "text"


def test_only_blocks_that_cannot_be_cast_are_parsed_again():
    assert read(column(["1"] * MANY + ["1.5"]), block_size=5_000).stages == [("Parsing", 7)]
    assert read(column(["1"] * MANY + ["x"]), block_size=5_000, on_error="skip").stages == [
        ("Parsing", 7),
        ("Converting", 1),
    ]


@pytest.mark.parametrize(
    ("text", "option"),
    [
        (column(["01/02/2026", "03/04/2026"]), 'date_format="%d/%m/%Y" or date_format="%m/%d/%Y"'),
        (column(["13/02/2026", "02/13/2026", "14/02/2026"]), "line 3.*with the day first.*date_format="),
        (column(["1,234", "12"]), "decimal="),
        (column(["1,234", "12"], ";"), "decimal="),
        (column(["1.234", "12"], ";"), "decimal="),
    ],
)
def test_cells_that_read_two_ways_raise_and_name_the_option(text, option):
    with pytest.raises(dz.SourceError, match=option):
        read(text)


def test_other_columns_may_show_the_decimal_sign_but_not_in_silence():
    result = read("a;b\n1.234;0,5\n2.000;1,25\n")
    assert result.lists == {"a": [1234, 2000], "b": [0.5, 1.25]}
    assert 'decimal=","' in result.warnings[0]


def test_day_numbers_of_a_spreadsheet_stay_numbers_and_warn():
    result = read("Order date,n\n45294,45294\n45305,45305\n")
    assert result.lists["Order date"] == [45294, 45305]
    (warning,) = result.warnings
    assert '"Order date"' in warning


def test_a_two_digit_year_that_could_be_the_day_warns():
    result = read(column(["24/01/15"]))
    assert result.lists["v"] == ["2015-01-24"]
    assert "date_format=" in result.warnings[0]


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1,234"], {"decimal": ","}, [1.234]),
        (["1,234"], {"decimal": "."}, [1234]),
        (["01/02/2026", "03/04/2026 10:30"], {"date_format": "%m/%d/%Y"}, ["2026-01-02", "2026-03-04T10:30"]),
        (["24/01/15"], {"date_format": "%y/%m/%d"}, ["2024-01-15"]),
        (["20260102", "20261231"], {"date_format": "%Y%m%d"}, ["2026-01-02", "2026-12-31"]),
        (["20260102", "17"], {"date_format": "%Y%m%d"}, [20260102, 17]),
        (["2024-060"], {"date_format": {"v": "%Y-%j"}}, ["2024-02-29"]),
        (["1", "-999", "-999.0", "NA"], {"missing": ["-999"]}, [1, None, None, None]),
        (["a", "?", "NA"], {"missing": "?"}, ["a", "", "NA"]),
        (["007", "12.0", "1e3"], {"types": {"v": "int"}}, [7, 12, 1000]),
        (["007", "12345678901234567890", ""], {"types": {"v": "float"}}, [7.0, 12345678901234567890.0, None]),
        (["1", "no", "Y"], {"types": {"v": "bool"}}, [True, False, True]),
        (["1.50", "NA", ""], {"types": {"v": str}}, ["1.50", "NA", ""]),
    ],
)
def test_options_decide_a_column(cells, options, values):
    result = read_alike(column(cells), sizes=[9], **options)
    assert (result.lists["v"], result.warnings) == (values, [])


@pytest.mark.parametrize(
    ("kind", "cell"), [("int", "1.5"), ("int", ""), ("float", "x"), ("bool", "2"), ("datetime", "x")]
)
def test_a_cell_that_is_not_of_the_named_type_raises(kind, cell):
    good = "2024-01-01" if kind == "datetime" else "1"
    with pytest.raises(dz.SourceError, match='line 3, column "v": expected'):
        read(column([good, cell, good]), types={"v": kind})


def test_skipping_accounts_for_every_row_at_any_block_size():
    lines = [f'{n},"a\nb",{n}.5' if n % 50 == 0 else f"{n},c,{n}.5" for n in range(600)]
    lines[10], lines[310], lines[420], lines[599] = "10,c", "310,c,oops", "420,c,1,2", "no,c,no"
    result = read_alike("id,s,x\n" + "\n".join(lines), sizes=[100, 1_000], on_error="skip")
    assert result.lists["id"] == [n for n in range(600) if n not in (10, 310, 420, 599)]
    assert [(entry["file"], entry["line"]) for entry in result.skipped] == [("a.csv", n) for n in (13, 319, 431, 613)]
    assert result.skipped[1]["reason"] == 'column "x": expected a number, found "oops".'
