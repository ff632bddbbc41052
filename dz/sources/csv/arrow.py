"""The columns of a segment, parsed by pyarrow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dz.sources.columns import MAX_EXACT_INTEGER
from dz.sources.csv.column import (
    MISSING_WHOLE,
    NULLS,
    NumberCells,
    ParsedColumns,
    TextCells,
    buffer_of,
    by_form,
    text_of,
)
from dz.sources.csv.layout import FileLayout, NumberForm
from dz.sources.csv.options import CsvOptions
from dz.sources.csv.records import SCAN_STEP, Quotes, byte_table, view

MIN_ARROW_BLOCK = 1 << 20
_CODED = pa.dictionary(pa.int32(), pa.string())


def parse_with_arrow(
    data: bytes,
    quotes: Quotes,
    layout: FileLayout,
    options: CsvOptions,
    wanted: Sequence[int],
    forms: Mapping[int, NumberForm],
    *,
    width: int,
    arrow_block: int,
) -> ParsedColumns | None:
    """The `wanted` columns; nothing unless all rows have `width` cells, and those with `forms` hold only numbers."""
    if not data:
        return ParsedColumns(0, [], dict.fromkeys(wanted, TextCells.blank(0)))
    dialect = layout.dialect
    decimal, number_columns = by_form({index: form for index, form in forms.items() if index < width})
    if number_columns and (misleading := _misleading_columns(data, quotes, dialect.separator, width, decimal)):
        number_columns = {form: sorted(set(columns) - misleading) for form, columns in number_columns.items()}
    types = dict.fromkeys(wanted, _CODED)
    # Numbers seldom repeat, so coding them would not pay.
    types |= dict.fromkeys((index for index in wanted if layout.families[index] == "number"), pa.string())
    types |= dict.fromkeys((0, layout.probe_column), _CODED)
    for form, columns in number_columns.items():
        types |= dict.fromkeys(columns, pa.float64() if form == decimal else pa.int64())
    has_quotes = bool(len(quotes.edges))
    if has_quotes and b"\r" in data:
        arrow_block = len(data)  # pyarrow drops the LF of a quoted CRLF that two of its blocks share.

    def read(indices: Sequence[int]) -> Any:
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=min(arrow_block, len(data)) + 2, column_names=[*map(str, range(width))]
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quote or False,
                newlines_in_values=has_quotes,
                ignore_empty_lines=not options.keeps_blank_lines,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types={str(index): types[index] for index in indices},
                null_values=NULLS,
                decimal_point=decimal,
                include_columns=[*map(str, indices)],
            ),
        )

    present = [index for index in wanted if index < width]
    try:
        table = read(present)
    except pa.ArrowInvalid:
        return None
    rows, parsed = len(table), dict(zip(present, table.columns, strict=True))
    numbers: list[NumberCells] = []
    inexact: list[int] = []
    for form, columns in number_columns.items():
        if columns and rows:
            cells, others = _number_cells(columns, [parsed.pop(index) for index in columns], form)
            numbers.append(cells)
            inexact += others
    if inexact:
        types |= dict.fromkeys(inexact, pa.string())
        parsed |= zip(inexact, read(inexact).columns, strict=True)
    texts = {index: _text_cells(chunks) for index, chunks in parsed.items()}
    return ParsedColumns(rows, numbers, texts | {index: TextCells.blank(rows) for index in wanted if index >= width})


def _misleading_columns(data: bytes, quotes: Quotes, separator: str, width: int, decimal: str) -> set[int]:
    """The columns with a cell such as 007, 0x1F or +4930123456, which pyarrow would take for a number."""
    array = view(data)
    # A quick pass finds each 0 that has a low byte or a delimiter before it, and a digit or letter after it.
    zeros = [np.flatnonzero(array[:1] == ord("0"))]
    for start in range(0, len(array), SCAN_STEP):
        step = array[start : start + SCAN_STEP + 2]
        found = step[:-2] < ord(".")
        if separator > ".":
            found |= step[:-2] == ord(separator)
        if decimal == "," != separator:
            found &= step[:-2] != ord(",")
        found &= step[1:-1] == ord("0")
        found &= step[2:] >= ord("0")
        if found.any():
            zeros.append(np.flatnonzero(found) + (start + 1))
    starts = np.concatenate(zeros)
    starts = starts[byte_table("0123456789xX")[array.take(starts + 1, mode="clip")]]
    starts -= (starts > 0) & byte_table("+-")[array[starts - 1]]
    if b"+" in data:
        pluses = np.flatnonzero(array == ord("+"))
        for ahead in range(1, 11):
            pluses = pluses[array.take(pluses + ahead, mode="clip") - np.uint8(ord("0")) < 10]
        starts = np.append(starts, pluses)
    starts = starts[(starts == 0) | byte_table(f"\r\n \t\"'{separator}")[array[starts - 1]]]
    if not len(starts):
        return set()
    if width == 1:
        return {0}
    # If the rows are even, as they must be for pyarrow, the delimiters before a cell tell its column.
    delimiters = quotes.outside(np.flatnonzero(array == ord(separator)))
    columns = set(np.flatnonzero(np.bincount(delimiters.searchsorted(starts) % (width - 1))).tolist())
    return columns | {width - 1} if 0 in columns else columns


def _number_cells(indices: Sequence[int], columns: Sequence[Any], form: str) -> tuple[NumberCells, list[int]]:
    """Columns of one type, and the places of those whose text is needed to read them exactly."""
    joined = pa.concat_arrays([chunk for column in columns for chunk in column.chunks])
    is_whole, shape = pa.types.is_integer(joined.type), (len(columns), len(columns[0]))
    values = buffer_of(joined, np.int64 if is_whole else np.float64).reshape(shape)
    missing = None
    if joined.null_count:
        valid_bits = np.frombuffer(joined.buffers()[0], np.uint8)
        missing = np.unpackbits(~valid_bits, count=values.size, bitorder="little").view(bool).reshape(shape)
        values[missing] = 0
    if is_whole:
        is_declined = values.min(axis=1) == MISSING_WHOLE
    else:
        values += 0  # This turns -0.0 into 0.0, as `convert` does.
        is_declined = ~((values.min(axis=1) > -MAX_EXACT_INTEGER) & (values.max(axis=1) < MAX_EXACT_INTEGER))
    if missing is not None:
        values[missing] = MISSING_WHOLE if is_whole else np.nan
    missing_counts = np.array([column.null_count for column in columns])
    return NumberCells(indices, values, missing_counts, form).exact_part(is_declined)


def _text_cells(chunks: Any) -> TextCells:
    if not len(chunks):
        return TextCells.blank(0)
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if isinstance(array, pa.DictionaryArray):
        return TextCells(text_of(array.dictionary), buffer_of(array, np.int32))
    return TextCells(text_of(array), None)
