"""The CSV reader: its kernel against the `csv` module, and its detection against the table that was written."""

import csv
import gzip
import io
import os
import re
from unittest import mock

import numpy as np

import dz
from dz.sources.csv import source
from dz.sources.csv.column import MISSING_WHOLE, NULLS
from dz.sources.csv.compiled import parse_with_kernel
from dz.sources.csv.kernels import LIBRARY
from dz.sources.csv.layout import FileLayout
from dz.sources.csv.records import Dialect
from tests.fuzz.mutate import mutate, pick
from tests.sources.csv.reading import read

SHORT_RUN_CASES = 60


def kernels_with_bounds_checks():
    """Compiled in this process, since a failed check raises, which the library's own kernels cannot."""
    import numba

    from dz.sources.csv.kernels import table, texts

    def checked(function):
        *parameters, _ = function.__annotations__.values()
        return numba.njit(tuple(map(numba_type, parameters)), error_model="numpy")(function)

    def numba_type(annotation):
        if annotation is int:
            return numba.int64
        dtype, axes, is_written = annotation.__metadata__[0]
        return numba.types.Array(getattr(numba, dtype), axes, "C", readonly=not is_written)

    return {function.__name__: checked(function) for function in table.KERNELS + texts.KERNELS}


# On import, since compiling takes over a minute once the harness traces memory.
if os.environ.get("NUMBA_BOUNDSCHECK"):
    LIBRARY.loaded = kernels_with_bounds_checks()
assert LIBRARY.load()

CELLS = {
    "int": ["1", "-22", "0", "12345678", "123456789012", str(2**63 - 1)],
    "float": ["1.5", "-0.25", "3e-7", "0.12345678901234568", "1234567.5"],
    "text": ["word", "two words", "é€", 'say "hi"', "a,b;c", "line\nbreak", "w" * 70],
}
ODD_COLUMNS = [["2024-01-31", "13/02/2026 10:30", ""], ["true", "FALSE"], ["1,5", "1.234,5", "NA"], ["007", "$5", "-"]]
WORDS = [
    *(sign.encode() for sign in "\"',;\t|\n\r #\\\0\x01\x1a\x1f\ufeffé"),
    *(b'""', b"\r\n", b"\n\n", b"::", b'\\"', b"NA", b"007", b"1e400", b"9" * 20, b"\xe9", b"\nTotal,1\n", b"sep=;\n"),
]
OPTIONS = [
    *({"header": header} for header in (False, True, 2)),
    *({"types": {"c0": name}} for name in ("int", "float", "bool", "datetime")),
    *({"delimiter": delimiter} for delimiter in ("", " ", ",", "::")),
    *({"skip_blank_lines": False}, {"skip_rows": 1}, {"skip_footer": 1}, {"quote": ""}, {"comment": "#"}),
    *({"missing": ["0"]}, {"columns": ["c1"]}, {"decimal": ","}, {"date_format": "%Y%m%d"}, {"encoding": "utf-8"}),
]


def run_case(rng, folder):
    pick(rng, (check_kernel, check_kernel, check_intact_file, check_damaged_file, check_damaged_file))(rng, folder)


def random_rows(rng, columns):
    return [[pick(rng, cells) for cells in columns] for _ in range(pick(rng, (2, 5, 30, 200)))]


def written(rng, rows, delimiter):
    quoting, end = pick(rng, (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)), pick(rng, ("\n", "\r\n"))
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=end).writerows(rows)
    return text.getvalue()


def check_kernel(rng, folder):
    """Whatever bytes the kernel does not decline, it reads as the `csv` module, `int` and `float` do."""
    types = [pick(rng, list(CELLS)) for _ in range(pick(rng, (2, 3, 9, 70)))]
    pools = [[cell for cell in CELLS[name] if '"' not in cell] + [""] for name in types]
    data = written(rng, random_rows(rng, pools), ";").encode()
    names = [f"c{index}" for index in range(len(types))]
    layout = FileLayout(Dialect(";"), None, b"", 1, 0, 0, names, names, len(names), [])
    forms = {index: "." if name == "float" else "int or missing" for index, name in enumerate(types) if name != "text"}
    for _ in range(10):
        damaged = mutate(rng, data, WORDS)
        if (columns := parse_with_kernel(LIBRARY.loaded, damaged, layout, list(range(len(names))), forms)) is None:
            continue
        rows = list(csv.reader(io.StringIO(damaged.decode("latin-1"), newline=""), delimiter=";"))
        assert all(len(row) == len(names) for row in rows), damaged
        assert len(columns.texts) + sum(len(cells.columns) for cells in columns.numbers) == len(names), damaged
        for cells in columns.numbers:
            parse, missing = (float, np.nan) if cells.form == "." else (int, MISSING_WHOLE)
            for index, values in zip(cells.columns, cells.values, strict=True):
                expected = [missing if row[index] in NULLS else parse(row[index]) for row in rows]
                np.testing.assert_array_equal(values, expected)
        for index, cells in columns.texts.items():
            found = [cells.value(code).decode("latin-1") for code in cells.codes]
            assert found == [row[index] for row in rows], damaged


def check_intact_file(rng, folder):
    """A table with a column of numbers comes back as it was written, in any dialect and with no options."""
    types = ["int", *(pick(rng, list(CELLS)) for _ in range(pick(rng, (2, 3, 6))))]
    names, rows = [f"c{index}" for index in range(len(types))], random_rows(rng, [CELLS[name] for name in types])
    rows[0] = [CELLS[name][0] for name in types]
    delimiter = pick(rng, (",", ";", "\t", "|", "\x01", "::"))
    text = written(rng, [names, *rows], "\x02" if delimiter == "::" else delimiter).replace("\x02", "::")
    text = pick(rng, ("", "", "A title\n\n", "# a comment\n")) + text + pick(rng, ("", "", "\nSource: here\n"))
    data = text.encode(pick(rng, ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be", "utf-32")))
    data = pick(rng, (bytes, bytes, gzip.compress))(data)
    parsers = [{"int": int, "float": float, "text": str}[name] for name in types]
    expected = {name: [parsers[index](row[index]) for row in rows] for index, name in enumerate(names)}
    assert read(data, block_size=max(8, len(data) // pick(rng, (1, 5)))).lists == expected, data


def check_damaged_file(rng, folder):
    """Blocks and the kernel make no difference, and a preview and a report raise nothing but a `DzError`."""
    columns = [pick(rng, [*CELLS.values(), *ODD_COLUMNS]) for _ in range(pick(rng, (1, 2, 3, 5)))]
    rows = [[f"c{index}" for index in range(len(columns))], *random_rows(rng, columns)]
    text = written(rng, rows[pick(rng, (0, 0, 1)) :], "\x02")
    text = text.replace("\x02", pick(rng, (",", ",", ";", "\t", " ", ", ", "::")))
    data = mutate(rng, text.encode(pick(rng, ["utf-8"] * 6 + ["cp1252", "utf-16"])), WORDS)
    if rng.random() < 0.05:
        data = mutate(rng, gzip.compress(data, mtime=0))
    options = {"on_error": pick(rng, ("raise", "skip"))} | (pick(rng, OPTIONS) if rng.random() < 0.5 else {})
    path = folder / "t.csv"
    path.write_bytes(data)

    expected = outcome(path, **options)
    with mock.patch.object(source, "COMPILED_BYTES", 0):
        assert outcome(path, **options) == expected, (data, options)
    in_blocks = outcome(path, block_size=max(5, len(data) // pick(rng, (2, 7))), **options)
    # The encoding is chosen for each block, so a file that has two is refused or warned of, by where they are cut.
    if not any(re.search("not all UTF-8|neither UTF-8", str(each)) for each in (expected, in_blocks)):
        assert in_blocks == expected or (isinstance(in_blocks, str) and isinstance(expected, str)), (data, options)
    try:
        str(dz.detect_csv(path, **options))
        reader = dz.read_csv(path, **options).source
        reader.sample(reader.list().parts, 5)
    except dz.DzError:
        pass


def outcome(path, **options):
    try:
        result = read(path, **options)
    except dz.DzError as error:
        return str(error)
    return result.lists, result.types, result.skipped, result.warnings
