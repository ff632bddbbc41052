"""The sources `from_numpy` and `from_pandas`."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.rows import SCAN_BYTES
from dz.core.schema import schema_to_json
from dz.core.table import Table
from dz.errors import ArgumentError
from dz.sources.base import Description, Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.columns import InputTable, by_column_name, check_row_counts, table_of
from dz.sources.unify import PartStart, Segment, open_segments, sample_parts

# Stores know their data by its digest, which takes text as JSON lists of this many values. So it cannot change.
_TEXT_VALUES_PER_LIST = 1 << 19


class MemorySource(Source):
    """A table that the caller holds. Its arrays are not copied, and are identified by content at each build."""

    def __init__(self, kind: str, data: InputTable, *, decode: bool = False) -> None:
        self.kind, self.data, self.decode = kind, data, decode

    def describe(self) -> Description:
        return {"kind": self.kind, "decode": True} if self.decode else {"kind": self.kind}

    def list(self) -> Listing:
        return Listing("", [Part(f"memory:{_digest(self.data.table)}")])

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        segment = Segment.of(self.data, self.kind)
        return sample_parts(parts, rows, lambda _: PartStart([segment], len(segment.rows)), staged=False)

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        return open_segments([[Segment.of(self.data, self.kind)]], state)

    def direct(self, parts: Sequence[Part]) -> OpenedSource:
        return open_segments([[Segment.of(self.data, self.kind)]], None)


def numpy_source(data: Any) -> MemorySource:
    place = "from_numpy"
    if isinstance(data, np.ndarray):
        table = table_of([(None, data)], place)
    elif isinstance(data, Mapping) and data:
        table = table_of(by_column_name(data.items(), place).items(), place)
    else:
        found = "an empty mapping" if isinstance(data, Mapping) else type(data).__name__
        raise ArgumentError(f'from_numpy takes arrays by name, as in {{"x": images, "y": labels}}; found {found}.')
    shapes = {name: values.shape for name, values in table.items()}
    check_row_counts(shapes, place, asked=True, remedy="Pass arrays that share their first axis.")
    return MemorySource(place, InputTable(table))


def pandas_source(frame: Any, decode: bool) -> MemorySource:
    import pandas as pd

    from dz.sources.frames import from_frame

    if not isinstance(frame, pd.DataFrame | pd.Series):
        raise ArgumentError(
            f"from_pandas takes a pandas DataFrame, found {type(frame).__name__}. See also from_numpy and from_dask."
        )
    return MemorySource("from_pandas", from_frame(frame, "from_pandas", decode=decode), decode=decode)


def _digest(table: Table) -> str:
    schema = tables.schema_of(table)
    state = hashlib.sha256(json.dumps(schema_to_json(schema)).encode())
    for name, field in schema.items():
        rows_per_list = max(1, _TEXT_VALUES_PER_LIST // max(1, field.size))
        for start in range(0, len(table[name]), rows_per_list):
            for data in _content(table[name][start : start + rows_per_list]):
                state.update(data)
    return state.hexdigest()[:32]


def _content(values: Values) -> Iterator[bytes | memoryview]:
    """A little at a time: the bytes of an array, or text as one JSON list."""
    if isinstance(values, np.ndarray) and values.nbytes <= SCAN_BYTES:
        yield values.tobytes()
        return
    if tables.field_of(values).kind in "LSC":
        for table in tables.split_by_bytes({"": values}, SCAN_BYTES):
            for array in tables.contents(table[""]):
                yield repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        return
    arrays = (tables.plain(table[""]) for table in tables.split_by_bytes({"": values}, SCAN_BYTES))
    if not tables.field_of(values).is_text:
        yield from (np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays)
        return
    for number, array in enumerate(arrays):
        yield b", " if number else b"["
        yield json.dumps(array.tolist())[1:-1].encode()
    yield b"]"
