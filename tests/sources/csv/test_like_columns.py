"""Many columns are read together as each would be alone, and ids are text from the start."""

import itertools
import random
import re

import numpy as np
import pytest

import dz
from dz.core import dates
from dz.core.cells import CellKind, kind_of, shape_of
from dz.core.text import TextArray
from dz.sources.csv import like_columns
from dz.sources.csv.column import TextCells
from tests.sources.csv.reading import read, read_alike

POOLS = [
    ["1", "-22", "0"],
    ["1", "2", "", "NA"],
    ["1.5", "2", "", "1e3"],
    ["1.234", "5.678"],
    ["0"] * 30 + ["0.25"],
    [""] * 30 + ["7"],
    ["3"] * 30 + ["007"],
    ["4"] * 30 + ["x"],
    ["5"] * 10 + [str(2**53 + 1)],
    ["a", "b", "NA", "-999"],
    ["true", "false"],
    ["2024-01-31", "", "2024-02-01 10:00:00.123456789"],
    ["13/01/24", "01/02/24"],
    ["2.5", "-999"],
]


def csv_of(columns):
    return "".join(",".join(row) + "\n" for row in [list(columns), *zip(*columns.values(), strict=True)])


@pytest.mark.parametrize("options", [{}, {"missing": ["-999"]}, {"types": {"c0": "float", "c3": "text"}}])
def test_columns_read_together_are_as_each_read_beside_a_key_alone(options, either_path, monkeypatch):
    monkeypatch.setattr("dz.sources.csv.detect._GUESS_BYTES", 0)
    monkeypatch.setattr("dz.sources.csv.messages._WARNINGS_SHOWN", 99)
    rng, key = random.Random(0), [str(row) for row in range(120)]
    columns = {f"c{index}": rng.choices(pool, k=len(key)) for index, pool in enumerate(POOLS * 2)}
    together = read_alike(csv_of({"key": key, **columns}), sizes=[5000], **options)
    monkeypatch.setattr(like_columns, "JOINED_CELLS", 1)
    warnings = []
    for name, cells in columns.items():
        types = {column: kind for column, kind in options.get("types", {}).items() if column == name}
        alone = read(csv_of({"key": key, name: cells}), **options | {"types": types})
        assert (together.types[name], together.lists[name]) == (alone.types[name], alone.lists[name]), name
        warnings += alone.warnings
    assert together.warnings == warnings


def test_a_table_of_thousands_of_columns_is_parsed_once_in_one_block(either_path):
    values = np.random.default_rng(0).normal(size=(3000, 60)).round(3)
    values[::3] = values[::3].round()
    values[::2, 40] = np.nan
    columns = {f"g{index}": [f"{value:g}" for value in line] for index, line in enumerate(values)}
    result = read(csv_of(columns))
    np.testing.assert_array_equal(list(result.batch.values()), values)
    assert result.stages == [("Parsing", 1)]


def test_the_first_bad_cell_of_a_row_is_named_among_like_columns():
    columns = {name: ["1.5"] * 200 for name in "abc"}
    columns["c"][150] = columns["b"][150] = columns["a"][160] = "oops"
    with pytest.raises(dz.SourceError, match=r'line 152, column "b".*"oops"'):
        read(csv_of(columns))
    assert [entry["line"] for entry in read(csv_of(columns), on_error="skip").skipped] == [152, 162]


def test_hexadecimal_ids_are_text_and_parsed_once(either_path):
    rng = random.Random(0)
    columns = {
        "id": [f"{rng.getrandbits(32):08x}" for _ in range(3000)],
        "few": rng.choices(["12e45678", "12345678", "1234e567", ""], k=3000),
        "n": ["1"] * 3000,
    }
    result = read(csv_of(columns), block_size=8000)
    assert (result.lists["id"], result.lists["few"], result.warnings) == (columns["id"], columns["few"], [])
    assert [label for label, _ in result.stages] == ["Parsing"]


def test_a_column_that_only_begins_as_text_has_all_of_its_cells_judged(monkeypatch):
    monkeypatch.setattr("dz.sources.csv.detect._GUESS_BYTES", 0)
    cells = ["ab", "1", "2", "3"] * 10 + ["4"] * 200
    result = read_alike(csv_of({"n": ["1"] * len(cells), "v": cells}), sizes=[150])
    assert result.lists["v"] == cells
    assert '10 of its 240 values, such as "ab", are not numbers' in result.warnings[0]


def test_powers_that_float64_holds_stay_numbers():
    assert read("x,y\n1e5,1\n100e100,2\n1e0005,3\n1e999,4\n").lists["x"] == [1e5, 1e102, 1e5, float("inf")]


def test_no_number_or_date_is_taken_for_an_id():
    parts = ["", "1", "20240131", "-", "e", "T101010", "Z", "utc", "st", "feb", "DEC", "sept", "March", "a"]
    cells = sorted({"".join(some) for some in itertools.product(parts, repeat=4)})
    kinds = TextCells(TextArray.from_strings(cells), None)._surely_text()
    for cell in itertools.compress(cells, kinds):
        shape = shape_of(cell)
        assert kind_of(shape) is CellKind.TEXT and not dates.match(shape.encode(), None), cell
    assert all(is_text for cell, is_text in zip(cells, kinds, strict=True) if re.fullmatch(r"\d+a\d*", cell))
