"""The columns of a segment, parsed by dz's own kernel, which takes only rows and numbers that need no thought."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dz.core.intrinsics import LEAST_BYTES
from dz.core.schema import Array
from dz.sources.csv.column import NULLS, Cells, NumberCells, TextCells, string_array
from dz.sources.csv.kernels import table
from dz.sources.csv.layout import FileLayout, NumberForm
from dz.sources.csv.options import CsvOptions
from dz.sources.csv.records import LF, view

_NULL_KEYS = np.array([table.short_key(null.encode()) for null in NULLS])
_BATCH_CELLS = 4096
_FIRST_SLOTS = 1 << 15  # Four for each distinct text.


def parse_with_kernel(
    data: bytes, layout: FileLayout, options: CsvOptions, wanted: Sequence[int], forms: Mapping[int, NumberForm]
) -> dict[int, Cells] | None:
    """The `wanted` columns, of which those with `forms` are numbers. Nothing if the kernel declines."""
    dialect, width = layout.dialect, layout.width
    if width == 1 or len(data) < LEAST_BYTES:  # In one column, an empty line would pass for a cell.
        return None
    if not data.endswith(b"\n"):
        data += b"\n"
    quote = ord(dialect.quote) if dialect.has_quotes(data) else -1
    decimal = "," if "," in forms.values() else "."
    kind_of = {"int": table.WHOLE, "int or missing": table.WHOLE, decimal: table.FRACTION}
    kinds = np.full(width, table.UNUSED)
    kinds[wanted] = [kind_of.get(forms.get(index, ""), table.TEXT) for index in wanted]
    numbers, texts = np.flatnonzero(kinds < table.TEXT).tolist(), np.flatnonzero(kinds == table.TEXT).tolist()

    max_rows = min(table.count(view(data), LF), len(data) // width)
    values, missing = np.empty((len(numbers), max_rows), np.int64), np.zeros((len(numbers), max_rows), bool)
    codes, spans = np.empty((len(texts), max_rows), np.int32), np.empty((len(texts), 2 * max_rows), np.int64)
    inputs = view(data), ord(dialect.separator), quote, ord(decimal), kinds, _NULL_KEYS
    outputs = values, values.view(np.float64), missing, codes, spans
    batch_cells = max(_BATCH_CELLS, 32 * width)
    rows, slots = table.CROWDED, _FIRST_SLOTS
    while rows == table.CROWDED:
        counts = np.zeros(width, np.int64)
        workspace = np.zeros(slots, np.int64), np.empty(batch_cells, np.int64), np.empty((2, batch_cells), np.int64)
        rows = table.parse(*inputs, *outputs, counts, *workspace)
        slots = min(16 * slots, 4 << (len(texts) * max_rows).bit_length())
    if rows == table.IRREGULAR:
        return None

    columns: dict[int, Cells] = {}
    for index, own_values, own_missing in zip(numbers, values[:, :rows], missing[:, :rows], strict=True):
        dtype = np.int64 if kinds[index] == table.WHOLE else np.float64
        columns[index] = cells = NumberCells(
            own_values.view(dtype), own_missing if counts[index] else None, forms[index]
        )
        if not cells.are_exact:
            return None
    for index, own_codes, own_spans in zip(texts, codes[:, :rows], spans, strict=True):
        distinct = _gathered(own_spans[: 2 * counts[index]])
        columns[index] = TextCells(distinct, own_codes, options.format_of(layout.names[index]))
    return columns


def _gathered(spans: Array) -> Any:
    """`spans` hold addresses, so the data that they came from must still be alive."""
    offsets = np.append(0, np.cumsum(spans[1::2])).astype(np.int32)
    text = np.empty(offsets[-1], np.uint8)
    table.gather(spans, text)
    return string_array(text, offsets)
