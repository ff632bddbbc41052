"""dz's own parser: its numbers against `float` and `int`, and all else against the general path."""

import csv
import io
import itertools
import math
import random
import re
from fractions import Fraction

import numpy as np
import pytest

import dz
from dz.sources.csv import source
from dz.sources.csv.column import NULLS
from dz.sources.csv.compiled import parse_with_kernel
from dz.sources.csv.kernels import LIBRARY
from dz.sources.csv.layout import FileLayout
from dz.sources.csv.records import Dialect
from tests.sources.csv.reading import read


@pytest.fixture(autouse=True)
def kernels():
    assert LIBRARY.load()


def parse(text, plain, width=2, delimiter=";"):
    """The columns as lists, with None for a missing value; or None if the kernel declines."""
    names = [f"c{at}" for at in range(width)]
    layout = FileLayout(Dialect(delimiter), None, b"", 1, 0, 0, names, names, width, [])
    if (found := parse_with_kernel(LIBRARY.loaded, text.encode(), layout, list(range(width)), plain)) is None:
        return None
    columns = {}
    for index, cells in found.texts.items():
        strings = cells.values.tolist()
        assert len(set(strings)) == len(strings)
        columns[index] = [strings[code] for code in cells.codes]
    for cells in found.numbers:
        assert cells.missing().sum(axis=1).tolist() == cells.missing_counts.tolist()
        columns |= zip(cells.columns, np.where(cells.missing(), None, cells.values).tolist(), strict=True)
    return [columns[index] for index in range(width)]


def last_cell(cell, how):
    """At the very end of the data, where eight bytes cannot be read."""
    columns = parse("x" * 64 + f";{cell}\n", {1: how})
    return "declined" if columns[1] == [str(cell)] else columns[1][0]


def test_every_short_cell_is_read_as_python_reads_it_or_declined():
    for cell in ("".join(signs) for size in range(1, 5) for signs in itertools.product("079-.e+:", repeat=size)):
        whole = re.fullmatch(r"-?(0|[1-9]\d*)", cell)
        assert last_cell(cell, "int or missing") == (int(cell) if whole else "declined"), cell
        plain = re.fullmatch(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", cell) and not re.search(r"e\d\d", cell)
        if plain or last_cell(cell, ".") != "declined":
            assert repr(last_cell(cell, ".")) == repr(float(cell) + 0.0) and not re.match(r"\+|-?0\d", cell), cell


@pytest.mark.parametrize("decimal", ".,")
def test_fractions_are_rounded_as_float_rounds_them(decimal):
    rng, cells = random.Random(0), []
    for _ in range(10_000):
        number = rng.uniform(-1, 1) * 10.0 ** rng.choice([rng.randint(-150, 15), rng.randint(-3, 6)])
        cells += [repr(number), f"{number:.18e}", f"{number:.{rng.randint(0, 17)}E}", f"{number:.{rng.randint(0, 3)}f}"]
        # The hardest lie at, and just beside, the middle between two floats.
        low = rng.uniform(1, 2) * 2.0 ** rng.choice([rng.randint(-300, 52), rng.randint(48, 52)])
        middle, power = (Fraction(low) + Fraction(math.nextafter(low, math.inf))) / 2, 18 - math.floor(math.log10(low))
        cells += [f"{int(middle * 10**power) + step}e-{power}" for step in (-1, 0, 1)]
        cells.append(f"{2.0 ** rng.randint(-40, 40):.18e}")
    cells += ["0.99999999999999999", "9007199254740991", "0e-150", "-0.0", "0.00000000000000000000000001"]
    _, values = parse("".join(f"x;{cell}\n" for cell in cells).replace(".", decimal), {1: decimal})
    assert list(map(repr, values)) == [repr(float(cell) + 0.0) for cell in cells]


def test_whole_numbers_of_every_length():
    numbers = [sign * (10**size + step) for size in range(19) for step in (-1, 0, 7) for sign in (1, -1)]
    numbers += [2**63 - 1, 1 - 2**63]
    assert parse("".join(f"{n};{n}\n" for n in numbers), {0: "int", 1: "int or missing"}) == [numbers, numbers]


@pytest.mark.parametrize(
    ("how", "cells"),
    [
        (
            "int or missing",
            [2**63, 2**64 + 5, 10**30, "000000000007", "1234567890.", "12345678 9", "1e3", "0x1F", "na", "１"],
        ),
        (".", [2**53, "1e16", "1e999", "1e-999", "inf", "0.123456789012345678901", "0012345678.5", "1.2.3", "1,5"]),
        ("int", NULLS),
    ],
)
def test_what_needs_thought_is_declined(how, cells):
    assert [last_cell(cell, how) for cell in cells] == ["declined"] * len(cells)


def test_the_usual_markers_are_missing_values():
    assert {
        last_cell(quote + null + quote, how) for null in NULLS for how in ("int or missing", ".") for quote in ("", '"')
    } == {None}


@pytest.mark.parametrize(("width", "rows"), [(2, 30_000), (3, 100), (5_000, 70)])
def test_few_or_many_distinct_texts_in_few_or_many_columns(width, rows):
    rng = random.Random(width)
    stems = ["", "\0", "é", "a" * 7, "a" * 8, "x;\r\n" * 9]
    table = [
        [rng.choice(stems) + rng.choice(["", str(rng.randrange(rows))]) for _ in range(width)] for _ in range(rows)
    ]
    csv.writer(text := io.StringIO(), delimiter=";").writerows(table)
    assert parse(text.getvalue(), {}, width) == [list(column) for column in zip(*table, strict=True)]


def test_any_bytes_give_the_cells_of_the_csv_module_or_are_declined():
    rng, taken = random.Random(0), 0
    for _ in range(5_000):
        text = "".join(rng.choice(["a;b\n", '"a;";\r\n', ';""\n', 'abcdefghi;"\n"\n']) for _ in range(20))
        for _ in range(rng.randint(0, 2)):
            at = rng.choice([rng.randint(0, len(text)), len(text) - 1])
            text = text[:at] + rng.choice(['"', '""', ";", "\n", "\r", "", "x"]) + text[at + rng.randint(0, 2) :]
        if columns := parse(text, {}):
            taken += 1
            rows = csv.reader(io.StringIO(text, newline=""), delimiter=";", strict=True)
            assert list(map(list, zip(*columns, strict=True))) == list(rows), text
    assert 2_000 < taken < 4_000


def outcome(data, **options):
    try:
        result = read(data, **options)
    except dz.DzError as error:
        return re.sub(r"\S*a\.csv", "", str(error))
    return result.lists, result.types, result.skipped, result.warnings


@pytest.mark.parametrize("seed", range(25))
def test_an_odd_file_gives_the_same_rows_warnings_and_errors_on_either_path(seed, monkeypatch):
    rng = random.Random(seed)
    usual = [["1", "-22", "0"], ["1.5", "2", ""], ["a", '"b c"', "NA"], ["2024-01-31", ""], ["true", "false"], ["1,5"]]
    odd = ["007", "x", "", " 4", "1e400", "+4930123456", str(2**53 + 1), "0.5", '"', "\n", "\r", "\n\n", "#", "c0", "?"]
    for _ in range(8):
        delimiter, columns = rng.choice([";", "\t", "| "]), rng.choices(usual, k=rng.randint(2, 4))
        rows = [[f"c{at}" for at in range(len(columns))], *([*map(rng.choice, columns)] for _ in range(150))]
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(100, len(rows))
            rows[at] = rng.choice([rows[0], [""] * len(columns), *[rows[at]] * 6]).copy()
            rows[at][rng.randrange(len(columns))] = rng.choice([*odd, *rows[at]])
        data = rng.choice(["\n", "\r\n"]).join(map(delimiter.join, rows)) + rng.choice(["", "\n"])
        options = {"on_error": rng.choice(["raise", "skip"]), "block_size": rng.choice([300, None])}
        options |= rng.choice([{}, {}, {"missing": ["0"]}, {"columns": ["c1"]}, {"types": {"c0": "text"}}])
        expected = outcome(data, **options)
        with monkeypatch.context() as patch:
            patch.setattr(source, "COMPILED_BYTES", 0)
            assert outcome(data, **options) == expected, (data, options)
