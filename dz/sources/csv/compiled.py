"""The columns of a segment, parsed by dz's own kernel, which takes only rows and numbers that need no thought."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from dz.core.kernels.calling import LEAST_BYTES, LoadedKernels
from dz.core.schema import Array
from dz.core.text import TextArray, offsets_of
from dz.sources.csv.column import NULLS, NumberCells, ParsedColumns, TextCells, by_form
from dz.sources.csv.kernels import FRACTION, IRREGULAR, MAX_BYTES, TEXT, UNUSED, WHOLE, short_key
from dz.sources.csv.layout import FileLayout, NumberForm
from dz.sources.csv.records import LF, view

_NULL_KEYS = np.array([short_key(null.encode()) for null in NULLS])
_BATCH_CELLS = 8192
_LEAST_BATCH_ROWS = 128


def parse_with_kernel(
    kernels: LoadedKernels, data: bytes, layout: FileLayout, wanted: Sequence[int], forms: Mapping[int, NumberForm]
) -> ParsedColumns | None:
    """The `wanted` columns; nothing if the kernel declines. Those with `forms` are numbers, unless a cell is none."""
    dialect, width = layout.dialect, layout.width
    # In one column, an empty line would pass for a cell.
    if width == 1 or not LEAST_BYTES <= len(data) < MAX_BYTES - 1:
        return None
    if not data.endswith(b"\n"):
        data += b"\n"
    quote = ord(dialect.quote) if dialect.has_quotes(data) else -1
    decimal, number_columns = by_form(forms)
    text_columns = sorted(set(wanted).difference(*number_columns.values()))
    order = list(itertools.chain(*number_columns.values(), text_columns))
    kinds, lines = np.full(width, UNUSED), np.zeros(width, np.int64)
    kinds[text_columns], lines[order] = TEXT, np.arange(len(order))
    for form, columns in number_columns.items():
        kinds[columns] = FRACTION if form == decimal else WHOLE

    max_rows = min(kernels["count"](view(data), LF), len(data) // width)
    values, missing_counts = np.empty((len(order), max_rows), np.int64), np.zeros(width, np.int64)
    batch_cells = max(_BATCH_CELLS, min(_LEAST_BATCH_ROWS, max_rows) * width + width + 66)
    inputs = view(data), ord(dialect.separator), quote, ord(decimal), kinds, lines, _NULL_KEYS
    workspace = np.empty(batch_cells, np.int64), np.empty((3, batch_cells // width), np.int64)
    rows = kernels["parse"](*inputs, values, values.view(np.float64), missing_counts, *workspace)
    if rows == IRREGULAR:
        return None

    numbers: list[NumberCells] = []
    declined: list[int] = []
    for form, columns in number_columns.items():
        block, values = values[: len(columns), :rows], values[len(columns) :]
        cells = NumberCells(
            columns, block.view(np.float64) if form == decimal else block, missing_counts[columns], form
        )
        cells, others = cells.exact_part(kinds[columns] == UNUSED)
        numbers.append(cells)
        declined += others
    found = dict(zip(text_columns, _coded(kernels, data, values, rows), strict=True))
    if declined and (again := parse_with_kernel(kernels, data, layout, declined, {})):
        found |= again.texts
    return ParsedColumns(rows, numbers, found, are_lines=quote < 0)


def _coded(kernels: LoadedKernels, data: bytes, keys: Array, rows: int) -> list[TextCells]:
    """The columns whose keys these are."""
    if not len(keys):
        return []
    codes = np.empty((len(keys), rows), np.int32)
    text, offsets = np.empty(len(data) + 8, np.uint8), np.empty(codes.size + 1, np.int64)
    kernels["encode"](view(data), keys, codes, text, offsets, np.empty(2 << rows.bit_length(), np.int32))
    bounds = itertools.pairwise(offsets_of(codes.max(axis=1) + 1).tolist())
    return [
        TextCells(TextArray(text, offsets[first : last + 1]), own_codes)
        for own_codes, (first, last) in zip(codes, bounds, strict=True)
    ]
