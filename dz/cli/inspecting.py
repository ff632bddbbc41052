"""`dz inspect`."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

import dz
from dz.cli import formats, terminal
from dz.core import table as tables
from dz.core.head import format_cell
from dz.core.units import format_bytes
from dz.errors import printable

_SAMPLE_ROWS = 2_000  # Of a table: enough for a fair guess at its types and its length.
_MAX_COLUMNS = 200


def show(paths: Sequence[str], rows: int, reading: formats.ReadOptions) -> None:
    """Print a source's format, size, columns and first `rows`."""
    read = formats.read_call(paths, reading)
    source = read.on(dz).source
    parts = source.list().parts
    files = [file for part in parts for file in part.files]
    if read.name == "read_csv":
        terminal.result(replace(read, name="detect_csv", args=(paths[0],)).on(dz))
    else:
        terminal.result(printable(parts[0].name))
    tabular = read.name in formats.TABLE_READERS
    sample = source.sample(parts, max(rows, _SAMPLE_ROWS) if tabular else rows)
    is_exact = tables.length(sample.table) >= sample.rows or (len(parts) == 1 and not sample.staged)
    kind = {"read_files": "one row from each file"}.get(read.name, read.name.removeprefix("read_"))
    facts = {
        "format": f"{kind} (dz.{read.name})",
        "files": f"{len(files):,}, {format_bytes(sum(file.size for file in files))}",
        "rows": f"{'' if is_exact else 'about '}{sample.rows:,}",
    }
    terminal.result("".join(f"  {label:<13}{text}\n" for label, text in facts.items()))
    first = tables.cut(sample.table, 0, rows)
    columns = [
        [name, str(tables.field_of(values)), *map(format_cell, tables.plain(values))]
        for name, values in list(first.items())[:_MAX_COLUMNS]
    ]
    if sum(2 + max(map(len, column)) for column in columns) <= shutil.get_terminal_size().columns:
        header, *body = zip(*columns, strict=True)
        terminal.table(header, body)
    else:
        terminal.table(["column", "type", "first rows"], ([*column[:2], " | ".join(column[2:])] for column in columns))
    if len(first) > len(columns):
        terminal.result(f"and {len(first) - len(columns):,} more columns")
