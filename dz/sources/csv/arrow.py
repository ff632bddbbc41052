"""The columns of a segment, parsed by pyarrow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dz.sources.columns import MAX_EXACT_INTEGER
from dz.sources.csv.column import NULLS, Cells, NumberCells, TextCells, buffer_of
from dz.sources.csv.layout import FileLayout, NumberForm
from dz.sources.csv.options import CsvOptions
from dz.sources.csv.records import SCAN_STEP, Quotes, byte_table, view

MIN_ARROW_BLOCK = 1 << 20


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
) -> dict[int, Cells] | None:
    """The `wanted` columns; nothing unless all rows have `width` cells, and those with `forms` hold only numbers."""
    if not data:
        return {index: TextCells.blank(0) for index in wanted}
    dialect = layout.dialect
    decimal = "," if "," in forms.values() else "."
    misleading = _misleading_columns(data, quotes, dialect.separator, width, decimal) if forms else set()
    types = {}
    for index in wanted:
        form = None if index in misleading else forms.get(index)
        if form in ("int", "int or missing"):
            types[index] = pa.int64()
        elif form == decimal:
            types[index] = pa.float64()
        elif layout.families[index] == "number" and index not in (0, layout.probe_column):
            types[index] = pa.string()  # Numbers seldom repeat, so coding them would not pay.
        else:
            types[index] = pa.dictionary(pa.int32(), pa.string())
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
    columns: dict[int, Cells] = {index: TextCells.blank(len(table)) for index in wanted if index >= width}
    texts = {}
    for index, chunks in zip(present, table.columns, strict=True):
        if not pa.types.is_primitive(chunks.type):
            texts[index] = chunks
        elif numbers := _number_cells(chunks, forms[index]):
            columns[index] = numbers
    if inexact := [index for index in present if index not in columns and index not in texts]:
        types |= dict.fromkeys(inexact, pa.string())
        texts |= dict(zip(inexact, read(inexact).columns, strict=True))
    for index, chunks in texts.items():
        columns[index] = _text_cells(chunks, options.format_of(layout.names[index]))
    return columns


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


def _number_cells(chunks: Any, form: NumberForm) -> NumberCells | None:
    """The column, or nothing if its text is needed to read it exactly."""
    is_whole = pa.types.is_integer(chunks.type)
    values = np.empty(len(chunks), np.int64 if is_whole else np.float64)
    missing = np.zeros(len(chunks), bool) if chunks.null_count else None
    start = 0
    for chunk in chunks.chunks:
        rows = slice(start, start + len(chunk))
        start += len(chunk)
        # Adding 0 turns -0.0 into 0.0, as `convert` does.
        np.add(buffer_of(chunk, values.dtype), 0, out=values[rows])
        if missing is not None and chunk.null_count:
            valid_bits = np.frombuffer(chunk.buffers()[0], np.uint8)
            missing[rows] = np.unpackbits(~valid_bits, count=len(chunk), bitorder="little")
    if missing is not None:
        values[missing] = 0
    if not is_whole:
        if not -MAX_EXACT_INTEGER < values.min(initial=0) <= values.max(initial=0) < MAX_EXACT_INTEGER:
            return None
        if missing is not None:
            values[missing] = np.nan
    cells = NumberCells(values, missing, form)
    return cells if cells.are_exact else None


def _text_cells(chunks: Any, date_format: str | None) -> TextCells:
    if not len(chunks):
        return TextCells.blank(0)
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if pa.types.is_dictionary(array.type):
        return TextCells(array.dictionary, buffer_of(array, np.int32), date_format)
    return TextCells(array, None, date_format)
