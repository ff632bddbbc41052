"""The CSV source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dz import table as tables
from dz.rows import Concat
from dz.schema import Json, schema_from_json, schema_to_json
from dz.scratch import stage, staged
from dz.sources.base import Context, Listing, Opened, Part, Sample, Settled, Source
from dz.sources.csv.options import Options
from dz.sources.listing import list_parts
from dz.storage import Location
from dz.table import Table, Text


def _parse(data: bytes, options: Options) -> Table:
    import pyarrow as pa
    import pyarrow.csv as csv

    line = data[: data.find(b"\n")]
    delimiter = options.delimiter or max(",;\t|", key=lambda sign: line.count(sign.encode()))
    parsed = csv.read_csv(
        pa.py_buffer(data),
        csv.ReadOptions(use_threads=False),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        csv.ConvertOptions(include_columns=options.columns),
    )
    table: Table = {}
    for name, column in zip(parsed.column_names, parsed.columns, strict=True):
        if pa.types.is_string(column.type):
            coded = column.combine_chunks().dictionary_encode()
            table[name] = Text(coded.indices.to_numpy(), tables.objects(coded.dictionary.to_pylist()))
        else:
            values = column.to_numpy()
            table[name] = values.astype("M8[us]") if values.dtype.kind == "M" else values
    return table


def _task(item: Any, out: Location) -> Json:
    table = _parse(item[0].read(), item[1])
    return {"frames": stage(out, [table]), "schema": schema_to_json(tables.schema_of(table))}


@dataclass(frozen=True)
class CsvSource(Source):
    locations: tuple[Location, ...]
    options: Options
    block_size: int | None

    def describe(self) -> dict[str, Json]:
        return {"kind": "read_csv", **self.options.to_json()}

    def list(self) -> Listing:
        return list_parts(self.locations, (".csv",))

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        data = parts[0].files[0].read(0, 1 << 20)
        table = _parse(data[: data.rfind(b"\n") + 1], self.options)
        size = sum(part.files[0].size for part in parts)
        return Sample(tables.cut(table, 0, rows), tables.length(table) * size // len(data), True)

    def open(self, parts: Sequence[Part], context: Context, settled: Settled | None = None) -> Opened:
        done = context.run("parse", _task, [(part.files[0], self.options) for part in parts])
        schema = settled.schema if settled else schema_from_json(done[0].result["schema"])
        each = [staged(out, result["frames"], schema) for out, result in done]
        return Opened(Concat(schema, each), [len(rows) for rows in each])
