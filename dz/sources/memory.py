"""Data in memory: NumPy arrays and pandas frames."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.column_types import DictionaryArray
from dz.core.rows import InMemory
from dz.core.schema import Json, schema_to_json
from dz.core.table import Table
from dz.errors import ArgumentError
from dz.sources.base import Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.columns import Block, by_name, table_of, with_rows
from dz.sources.settle import opened, piece_of, sample_of


class MemorySource(Source):
    """A table that the caller holds. Its arrays are not copied, and are identified by content at each build."""

    def __init__(self, kind: str, block: Block) -> None:
        self.kind, self.block = kind, block

    def describe(self) -> dict[str, Json]:
        return {"kind": self.kind}

    def list(self) -> Listing:
        return Listing("", [Part(f"memory:{_digest(self.block.table)}")])

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        return sample_of(InMemory(self.block.table), rows)

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        return opened([[piece_of(self.block, self.kind)]], settled)

    def direct(self, parts: Sequence[Part]) -> OpenedSource:
        return opened([[piece_of(self.block, self.kind)]], None)


def numpy_source(data: Any) -> MemorySource:
    place = "from_numpy"
    if not (isinstance(data, np.ndarray) or (isinstance(data, Mapping) and data)):
        found = "an empty mapping" if isinstance(data, Mapping) else type(data).__name__
        raise ArgumentError(f'from_numpy takes arrays by name, as in {{"x": images, "y": labels}}; found {found}.')
    table = table_of(by_name(data.items(), place).items() if isinstance(data, Mapping) else [(None, data)], place)
    shapes = {name: values.shape for name, values in table.items()}
    with_rows(shapes, place, asked=True, way_out="Pass arrays that share their first axis.")
    return MemorySource(place, Block(table))


def pandas_source(frame: Any) -> MemorySource:
    import pandas as pd

    from dz.sources.frames import from_frame

    if not isinstance(frame, pd.DataFrame | pd.Series):
        raise ArgumentError(
            f"from_pandas takes a pandas DataFrame, found {type(frame).__name__}. See also from_numpy and from_dask."
        )
    return MemorySource("from_pandas", from_frame(frame, "from_pandas"))


def _digest(table: Table) -> str:
    state = hashlib.sha256(json.dumps(schema_to_json(tables.schema_of(table))).encode())
    rows = InMemory(table)
    for name in table:
        for piece in rows.scan(0, len(rows), [name]):
            values = piece[name]
            if isinstance(values, DictionaryArray):
                state.update(json.dumps(values.decode().tolist()).encode())
            else:
                state.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return state.hexdigest()[:32]
