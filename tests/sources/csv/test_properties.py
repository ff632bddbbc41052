"""Random tables in random dialects against the `csv` module, and random bytes against nothing but the error type."""

import contextlib
import csv
import io
import random

import pytest

import dz
from dz.sources.csv.records import Dialect, Records, split
from tests.sources.csv.reading import read

SIGNS = ['"', '""', ",", ";", "\t", "|", "\n", "\r\n", "\r", " ", "a", "b", "é", "1", "'", "\n1,2\n"]


def random_text(rng, longest=6):
    return "".join(rng.choices(SIGNS, k=rng.randint(0, longest)))


def random_table(rng):
    makers = {
        int: lambda: rng.randint(-(10 ** rng.randint(1, 18)), 10**6),
        float: lambda: rng.choice([round(rng.gauss(0, 100), 2) + 0.0, rng.random(), None]),
        str: lambda: "w" + random_text(rng, rng.choice([3, 6, 90])),
    }
    kinds = [int, *rng.choices(list(makers), k=rng.randint(1, 4))]
    rng.shuffle(kinds)
    rows = [[makers[kind]() for kind in kinds] for _ in range(rng.randint(3, 40))]
    rows[rng.randrange(len(rows))] = [{int: 1, float: 0.5, str: "w"}[kind] for kind in kinds]
    return [f"c{index}" for index in range(len(kinds))], kinds, rows


@pytest.mark.parametrize("seed", range(150))
def test_random_tables_come_back_at_any_block_size(seed, either_path):
    rng = random.Random(seed)
    names, kinds, rows = random_table(rng)
    delimiter, end = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    lines = []
    for row in [names, *rows]:
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(line.getvalue()[:-2])
    text = end.join(lines) + rng.choice([end, ""])
    _, *parsed = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    expected = {
        name: [kind(row[at]) if row[at] else None for row in parsed]
        for at, (name, kind) in enumerate(zip(names, kinds, strict=True))
    }
    data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "cp1252", "utf-16"]))
    result = read(data, block_size=max(1, len(data) // rng.choice([1, 3, 10, 30])))
    assert result.lists == expected
    assert [warning for warning in result.warnings if "Windows-1252" not in warning] == []


@pytest.mark.parametrize("seed", range(20))
def test_records_are_cut_where_the_csv_module_cuts_them(seed):
    rng = random.Random(seed)
    for _ in range(100):
        text, padded = random_text(rng, 30), rng.random() < 0.3
        expected = list(csv.reader(io.StringIO(text, newline=""), skipinitialspace=padded))
        records = Records(text.encode(), Dialect(",", padded=padded))
        assert len(records) == len(expected), text
        if not padded and not len(records.quotes.stray) and len(records.quotes.edges) % 2 == 0:
            cells = [split(records[at].decode(), records.dialect) if records[at] else [] for at in range(len(records))]
            assert cells == expected, text


@pytest.mark.parametrize("block_size", [3, 17, 64, 200, 1_000])
def test_a_quoted_cell_of_lines_that_look_like_rows_stays_one_cell(block_size):
    cells = ["1,2\n" * 3, "3,4\n" * 120, "x", '5,"6"\n' * 30, "\n"]
    csv.writer(text := io.StringIO()).writerows([("n", "s"), *enumerate(cells)])
    result = read(text.getvalue(), block_size=block_size)
    assert result.lists == {"n": list(range(5)), "s": cells}
    assert len(result.stages) < 16


def outcome(data, **options):
    with contextlib.suppress(dz.DzError):
        result = read(data, **options)
        return result.lists, result.types, result.skipped
    return None


def damaged_file(rng):
    parts = [*SIGNS, "#", "NA", "007", "1.5", "1,5", "2024-01-31", "1/2/24", "true", "Total", "\0", "\\", "-", "\ufeff"]
    if rng.random() < 0.3:
        data = bytearray("".join(rng.choices(parts, k=rng.randint(0, 40))).encode())
    else:
        cells = [rng.sample(["1", "22", "1.5", "x y", '"a,b"', "", "2024-01-31", "true"], 2) for _ in range(3)]
        rows = [["a", "b", "c"], *([rng.choice(choices) for choices in cells] for _ in range(rng.randint(0, 12)))]
        delimiter = rng.choice([",", ";", "\t", " ", ", "])
        data = bytearray(rng.choice(["\n", "\r\n"]).join(map(delimiter.join, rows)).encode())
    for _ in range(rng.randint(0, 4)):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 0, 1, 5])] = (
            rng.choice(parts).encode() if rng.random() < 0.9 else rng.randbytes(1)
        )
    return bytes(data)


@pytest.mark.parametrize("seed", range(30))
def test_damaged_files_give_one_result_or_a_dz_error_at_any_block_size(seed):
    rng = random.Random(seed)
    for _ in range(10):
        data, options = damaged_file(rng), {"on_error": rng.choice(["raise", "skip"])}
        as_utf8 = data.decode(errors="ignore")
        if as_utf8.encode() != data and not as_utf8.isascii():  # Two encodings: each block would choose its own.
            options["encoding"] = "utf-8"
        assert outcome(data, **options) == outcome(data, **options, block_size=rng.randint(5, 40)), data
