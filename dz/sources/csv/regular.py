"""The columns of a piece through dz's own kernel, which takes only rows and numbers that need no thought."""

from collections.abc import Mapping, Sequence

import numpy as np

from dz.core.intrinsics import LEAST_BYTES
from dz.core.schema import Array
from dz.sources.csv.column import NULLS, Numbers, Strings, strings_of
from dz.sources.csv.kernels import table
from dz.sources.csv.layout import Layout
from dz.sources.csv.options import Options
from dz.sources.csv.records import LF, count_lines, view

_NULL_KEYS = np.array([table.short_key(null.encode()) for null in NULLS])
_BATCH_CELLS = 4096
_FIRST_SLOTS = 1 << 15  # Four for each distinct text.


def read_regular(
    data: bytes, layout: Layout, options: Options, places: Sequence[int], plain: Mapping[int, str]
) -> tuple[dict[int, Numbers | Strings], int] | None:
    """The columns at `places`, of which the `plain` are numbers, and the line ends. Nothing if it is not regular."""
    dialect, width = layout.dialect, layout.width
    if width == 1 or len(data) < LEAST_BYTES:  # In one column, an empty line would pass for a cell.
        return None
    quote, unended = ord(dialect.quote) if dialect.has_quotes(data) else -1, not data.endswith((b"\n", b"\r"))
    lines = count_lines(data) if quote >= 0 else None  # Cells may hold some.
    data = data if data.endswith(b"\n") else data + b"\n"
    mark = "," if "," in plain.values() else "."
    kind_of = {"int": table.WHOLE, "whole": table.WHOLE, mark: table.FRACTION}
    kinds = np.full(width, table.UNUSED)
    kinds[places] = [kind_of.get(plain.get(at, ""), table.TEXT) for at in places]
    numbers, texts = np.flatnonzero(kinds < table.TEXT).tolist(), np.flatnonzero(kinds == table.TEXT).tolist()
    most, batch = min(table.count(view(data), LF), len(data) // width), max(_BATCH_CELLS, 32 * width)
    values, gaps = np.empty((len(numbers), most), np.int64), np.zeros((len(numbers), most), bool)
    codes, spans = np.empty((len(texts), most), np.int32), np.empty((len(texts), 2 * most), np.int64)
    form = ord(dialect.sign), quote, ord(mark), kinds, _NULL_KEYS
    rows, slots = table.CROWDED, _FIRST_SLOTS
    while rows == table.CROWDED:
        counts = np.zeros(width, np.int64)
        room = np.zeros(slots, np.int64), np.empty(batch, np.int64), np.empty((2, batch), np.int64)
        rows = table.parse(view(data), *form, values, values.view(np.float64), gaps, codes, spans, counts, *room)
        slots = min(16 * slots, 4 << (len(texts) * most).bit_length())
    if rows == table.IRREGULAR:
        return None
    columns: dict[int, Numbers | Strings] = {}
    for at, line, absent in zip(numbers, values[:, :rows], gaps[:, :rows], strict=True):
        whole = kinds[at] == table.WHOLE
        column = Numbers(
            line if whole else line.view(np.float64), absent if counts[at] else None, "" if whole else mark
        )
        if not column.fits(plain[at]):
            return None
        columns[at] = column
    for at, line, found in zip(texts, codes[:, :rows], spans, strict=True):
        columns[at] = Strings(_gathered(found[: 2 * counts[at]]), line, options.format_of(layout.names[at]))
    return dict(sorted(columns.items())), rows - unended if lines is None else lines


def _gathered(spans: Array) -> object:
    """`spans` hold addresses, so the data that they came from must still be alive."""
    offsets = np.append(0, np.cumsum(spans[1::2])).astype(np.int32)
    table.gather(spans, text := np.empty(offsets[-1], np.uint8))
    return strings_of(text, offsets)
